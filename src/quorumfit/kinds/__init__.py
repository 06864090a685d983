"""The kinds of model, as the saved file, the plots, the report and the command line know them.

All that is particular to a kind is in its own file. To add one, subclass `Kind` and list it here.
"""

from typing import Any

from quorumfit.kinds.base import Kind
from quorumfit.kinds.cells import Cells
from quorumfit.kinds.classification import Classification
from quorumfit.kinds.covariance import Covariance
from quorumfit.kinds.glm import Glm
from quorumfit.kinds.pca import PCA
from quorumfit.kinds.regression import Regression

KINDS: tuple[type[Kind], ...] = (Regression, Glm, PCA, Covariance, Classification, Cells)


def kind_of(model: Any) -> Kind:
    """Return the view of a fitted estimator, which may be of a subclass."""
    by_estimator = {kind.estimator: kind for kind in KINDS}
    for parent in type(model).__mro__:
        if parent.__name__ in by_estimator:
            model._require_fit()
            return by_estimator[parent.__name__](model)
    raise TypeError(f"This needs one of {', '.join(by_estimator)}, not a {type(model).__name__}.")


def kind_named(name: str) -> type[Kind]:
    """Return the kind that a record names."""
    for kind in KINDS:
        if kind.name == name:
            return kind
    raise ValueError(f"it holds a kind of model that is unknown here, {name!r}")
