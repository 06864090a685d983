"""The names and order in which a linear model's terms are shown."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from quorumfit.data.schema import Schema
from quorumfit.estimators.summary import coefficient_table
from quorumfit.models.glm.predictor import Predictor

INTERCEPT = "(intercept)"


def term_names(schema: Schema) -> list[str]:
    """Name every term, in the model's order. A level is named as `pandas.get_dummies` does."""
    levels = [f"{column.name}_{level}" for column in schema.categories for level in column.levels]
    return [INTERCEPT, *(str(column.name) for column in schema.numbers), *levels]


def shown_terms(schema: Schema, fit: Predictor) -> NDArray[np.intp]:
    """Return the terms that `coef_` holds, in the order of the user's columns."""
    shown: list[int] = []
    next_number, next_level = 1, 1 + len(fit.scale)
    for column in schema.features:
        if column.kind == "category":
            shown += range(next_level, next_level + len(column.levels))
            next_level += len(column.levels)
        else:
            shown.append(next_number)
            next_number += 1
    terms = np.array(shown, np.intp)
    return terms[fit.free[terms]]


def tabled_terms(schema: Schema, fit: Predictor) -> NDArray[np.intp]:
    """Return the terms of the summary: any intercept, and then those of `coef_`."""
    return np.append(np.flatnonzero(fit.free[:1]), shown_terms(schema, fit))


def term_owners(schema: Schema) -> list[str]:
    """Name what each term belongs to, in the model's order: for a level, its column."""
    levels = [str(column.name) for column in schema.categories for _ in column.levels]
    return [INTERCEPT, *(str(column.name) for column in schema.numbers), *levels]


def level_starts(schema: Schema) -> NDArray[np.intp]:
    """Return each category's first term."""
    counts = [len(column.levels) for column in schema.categories]
    return np.cumsum([1 + len(schema.numbers), *counts], dtype=np.intp)[:-1]


def term_table(schema: Schema, fit: Predictor, level: float, clustered: bool) -> pd.DataFrame:
    """Return the intercept and the coefficients with their uncertainty."""
    if clustered and fit.n_clusters < 2:
        raise ValueError(
            "Errors clustered by shard need a fit to at least two shards. Pass shards= to fit."
        )
    terms = tabled_terms(schema, fit)
    names = np.array(term_names(schema), dtype=object)[terms].tolist()
    estimates, errors = fit.coefficients()[terms], fit.standard_errors(clustered)[terms]
    dof = fit.n_clusters - 1 if clustered else fit.dof
    return coefficient_table(names, estimates, errors, fit.estimable[terms], dof, level)
