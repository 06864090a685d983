"""The fit that trusts every row."""

import warnings
from copy import copy
from typing import Any

import pandas as pd
from sklearn.base import clone

from quorumfit.contracts import QuorumWarning
from quorumfit.data.files import Files


def fit_plain(model: Any, X: Any, y: Any, weights: Any, shards: Any, exposure: Any) -> Any:
    """Fit the same columns with no row set aside. The arguments are those of `runs`."""
    schema = model.schema_
    names = [column.name for column in schema.features]
    plain = clone(model).set_params(max_outliers=0)
    if schema.expansion:
        plain._earlier = schema
    elif isinstance(X, Files) and schema.named:
        X = copy(X)
        X.features, X.categorical = names, [column.name for column in schema.categories]
    elif isinstance(X, pd.DataFrame) and schema.named:
        X = X[names].astype({column.name: "category" for column in schema.categories})
    plain.refine = True
    given = {"shards": shards} if schema.site else {}
    given |= {"exposure": exposure} if schema.exposure else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", QuorumWarning)
        return plain.fit(X, y, sample_weight=weights, **given)
