"""The covariance of a linear model's coefficients, and Wald's test of hypotheses about them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from quorumfit.contracts import Floats, Ints
from quorumfit.data.schema import Schema
from quorumfit.estimators.coefficients import INTERCEPT, tabled_terms, term_owners, term_table
from quorumfit.estimators.formula import expansion_of
from quorumfit.models.design import Factor
from quorumfit.models.glm.fit import GlmFit

#: A contrast adds nothing if the earlier ones leave less than this share of its variance.
_REDUNDANT = 1e-9


class WaldTest(NamedTuple):
    """An F test that some combinations of the coefficients are zero, or have given values."""

    statistic: float
    df: int  # the independent combinations
    dof: float  # of the covariance
    p_value: float

    def in_words(self) -> str:
        p_value = "< 1e-16" if self.p_value < 1e-16 else f"= {self.p_value:.2g}"
        return f"F({self.df:,}, {self.dof:,.0f}) = {self.statistic:.4g}, p {p_value}"


class Inference:
    """The coefficients of all of a fit's predictors. Several go by their names, as prefixes."""

    def __init__(
        self, schema: Schema, fit: GlmFit, predictor_names: list[Any], clustered: bool
    ) -> None:
        self._schema, self._fit, self._clustered = schema, fit, clustered
        self._prefixes = [f"{name}: " for name in predictor_names] if predictor_names[1:] else [""]
        first = fit.predictors[0]
        self._dof = first.n_clusters - 1 if clustered else first.dof
        self._tabled = tabled_terms(schema, first)
        self._owners = np.array(term_owners(schema), object)[self._tabled]

    def table(self, level: float) -> pd.DataFrame:
        """Return the estimates with their uncertainty."""
        tables = [
            term_table(self._schema, one, level, self._clustered).add_prefix(prefix, axis=0)
            for prefix, one in zip(self._prefixes, self._fit.predictors, strict=True)
        ]
        return pd.concat(tables).rename_axis("term")

    @cached_property
    def _table(self) -> pd.DataFrame:
        return self.table(0.95)

    @property
    def names(self) -> pd.Index:
        return self._table.index

    @cached_property
    def covariance(self) -> Floats:
        return self._fit.covariance(self._tabled, self._clustered)

    @cached_property
    def _terms(self) -> dict[str, Ints]:
        """The positions of each term's coefficients: over all predictors, and then for each."""
        owners = pd.Series(np.tile(self._owners, len(self._prefixes)))
        prefixed = np.repeat(np.array(self._prefixes, object), len(self._owners)) + owners
        return {
            **owners.groupby(owners, sort=False).indices,
            **owners.groupby(prefixed, sort=False).indices,
        }

    def factor_tests(self) -> dict[str, WaldTest]:
        """Test each term that has several coefficients as a whole."""
        factors = [name for name, count in Counter(self._owners).items() if count > 1]
        prefixes = [""] if self._fit.joint_covariances else self._prefixes
        tests = {prefix + name: self.test(prefix + name) for prefix in prefixes for name in factors}
        return {name: test for name, test in tests.items() if test.df}

    def test(self, hypothesis: Any, value: Any = 0.0) -> WaldTest:
        """Test the coefficients that are named, or else a matrix of contrasts."""
        estimates, estimable = self._table.estimate.to_numpy(), self._table.estimable.to_numpy()
        names = [hypothesis] if isinstance(hypothesis, str) else hypothesis
        if (
            isinstance(names, Sequence | np.ndarray | pd.Index)
            and len(names)
            and all(isinstance(n, str) for n in names)
        ):
            at = np.array(list(dict.fromkeys(np.concatenate([self._positions(n) for n in names]))))
            offsets, at = (estimates[at] - value)[estimable[at]], at[estimable[at]]
            covariance = self.covariance[np.ix_(at, at)]
        else:
            contrasts = self._contrasts(hypothesis)
            used: Any = contrasts.any(axis=0)
            if used[~estimable].any():
                lost = self.names[used & ~estimable].tolist()
                raise ValueError(f"The contrasts use {lost}, which the data cannot estimate.")
            offsets, contrasts = contrasts @ estimates - value, contrasts[:, used]
            covariance = contrasts @ self.covariance[np.ix_(used, used)] @ contrasts.T
        if np.isnan(covariance.diagonal()).any():  # The fit has no row to spare.
            return WaldTest(np.nan, 0, self._dof, np.nan)
        if np.isnan(covariance).any():
            raise ValueError(
                "The model does not hold the covariance between these coefficients. Test those of "
                "one class or tag at a time."
            )
        return self._wald(offsets, covariance)

    def _positions(self, name: str) -> Ints:
        expansion = expansion_of(self._schema)
        if expansion and name not in self._terms and name not in self.names:
            name = expansion.term_named(name)
        if name in self._terms:
            return self._terms[name]
        if name in self.names:
            return np.flatnonzero(self.names == name)
        near = get_close_matches(name, [*self._terms, *self.names], 3) or [*self._terms][:8]
        raise ValueError(
            f"The model has no term or coefficient {name!r}. It has, for example, {near}."
        )

    def _contrasts(self, given: Any) -> Floats:
        """Return a column for each coefficient. The intercepts' may have been left out."""
        names = self.names
        if isinstance(given, Mapping | pd.Series):
            given = pd.DataFrame([given])
        if isinstance(given, pd.DataFrame):
            if len(unknown := given.columns.difference(names)):
                raise ValueError(
                    f"The model has no coefficients {unknown.tolist()}. See cov_params()."
                )
            given = given.reindex(columns=names, fill_value=0)
        contrasts = np.atleast_2d(np.asarray(given, dtype=np.float64))
        slopes = np.ones(len(names), bool)
        slopes[self._terms.get(INTERCEPT, [])] = False
        if (
            contrasts.ndim != 2
            or contrasts.shape[1] not in (len(names), slopes.sum())
            or not np.isfinite(contrasts).all()
        ):
            raise ValueError(
                f"The contrasts have shape {contrasts.shape}. Give finite numbers, in a column for "
                f"each of the {len(names)} rows of cov_params()."
            )
        whole = np.zeros((len(contrasts), len(names)))
        whole[:, slopes | (contrasts.shape[1] == len(names))] = contrasts
        return whole

    def _wald(self, offsets: Floats, covariance: Floats) -> WaldTest:
        errors = np.sqrt(covariance.diagonal().clip(0))
        offsets = offsets[errors > 0] / errors[errors > 0]
        correlations = covariance[np.ix_(errors > 0, errors > 0)]
        if len(offsets) == 0:
            return WaldTest(np.nan, 0, self._dof, np.nan)
        correlations = correlations / errors[errors > 0] / errors[errors > 0, None]
        factor = Factor.of(correlations, np.arange(len(offsets)), np.full(len(offsets), _REDUNDANT))
        statistic, dof = float(offsets @ factor.solve(offsets)) / factor.rank, self._dof
        if self._clustered:  # A covariance from few shards is rough, as Hotelling's T² allows.
            dof = self._dof + 1 - factor.rank
            statistic *= dof / self._dof
        return WaldTest(statistic, factor.rank, dof, float(fdtrc(factor.rank, dof, statistic)))
