"""The summaries of PCA and covariance fits."""

from typing import Any

import numpy as np
import pandas as pd

from quorumfit.estimators.summary import Summary, format_number, row_facts

LOCATION = "(location)"
_MAX_COMPONENTS_LISTED = 10


class _Numbers(Summary):
    """A summary whose column names are the user's, so that none has a special meaning."""

    def formatted(self) -> pd.DataFrame:
        return self.table.map(format_number)


def component_names(count: int) -> list[str]:
    """Return PC1, PC2 and so on."""
    return [f"PC{number}" for number in range(1, count + 1)]


def pca_summary(model: Any) -> Summary:
    """Return the loadings, one column a component, and the variance that each explains."""
    names, ratios = component_names(model.n_components_), model.explained_variance_ratio_
    facts = row_facts(model) | {"Explained": f"{ratios.sum():.1%} of the inliers' variance"}
    for at, name in enumerate(names[:_MAX_COMPONENTS_LISTED]):
        facts[name] = f"variance {format_number(model.explained_variance_[at])} ({ratios[at]:.1%})"
    table = pd.DataFrame(model.components_.T, _features(model), names)
    return _Numbers(f"Robust PCA of {len(table):,} columns", facts, table, model.notes_)


def covariance_summary(model: Any) -> Summary:
    """Return the location, and beside it the covariance matrix."""
    names = _features(model)
    facts = row_facts(model) | {
        "Rank": f"{model.rank_:,}",
        "Cutoff": f"a robust distance of {format_number(model.cutoff_)}",
    }
    cells = np.column_stack([model.location_, model.covariance_])
    table = pd.DataFrame(cells, names, [LOCATION, *names])
    return _Numbers(f"Robust covariance of {len(table):,} columns", facts, table, model.notes_)


def _features(model: Any) -> pd.Index:
    return pd.Index([column.name for column in model.schema_.features], name="column")
