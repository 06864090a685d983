"""The names and order in which a linear model's terms are shown."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from quorumfit.data.schema import Schema
from quorumfit.estimators.formula import expansion_of
from quorumfit.estimators.summary import coefficient_table
from quorumfit.models.glm.predictor import Predictor

INTERCEPT = "(intercept)"


def intercept_name(schema: Schema) -> str:
    """With a formula, all names are statsmodels'."""
    return "Intercept" if schema.expansion else INTERCEPT


def term_names(schema: Schema) -> list[str]:
    """Name every term, in the model's order. A level is named as `pandas.get_dummies` does."""
    levels = [
        level if schema.expansion else f"{column.name}_{level}"
        for column in schema.design.categories
        for level in column.levels
    ]
    return [intercept_name(schema), *(str(c.name) for c in schema.design.numbers), *levels]


def shown_terms(schema: Schema, fit: Predictor) -> NDArray[np.intp]:
    """Return the terms that `coef_` holds, in the order of the user's columns."""
    shown: list[int] = []
    next_number, next_level = 1, 1 + len(fit.scale)
    for column in schema.design.features:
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
    """Name what each term belongs to, in the model's order: its column, or its formula's term."""
    design, expansion = schema.design, expansion_of(schema)
    numbers = [str(column.name) for column in design.numbers]
    if expansion:
        numbers[: len(expansion.owners)] = expansion.owners
    levels = [str(column.name) for column in design.categories for _ in column.levels]
    return [INTERCEPT, *numbers, *levels]


def term_positions(old: Schema, new: Schema) -> NDArray[np.intp]:
    """Return where each term lies among those of a schema that has more levels."""

    def keys(schema: Schema) -> list[Any]:
        design = schema.design
        levels = [(column.name, level) for column in design.categories for level in column.levels]
        return [None, *(column.name for column in design.numbers), *levels]

    places = {key: at for at, key in enumerate(keys(new))}
    return np.array([places[key] for key in keys(old)], np.intp)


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
