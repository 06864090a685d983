"""The covariance of a linear model's coefficients, and Wald's test of hypotheses about them."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from quorumfit.contracts import Floats, Ints
from quorumfit.estimators.coefficients import INTERCEPT
from quorumfit.models.design import Factor

#: A contrast adds nothing if the earlier ones leave less than this share of its variance.
_REDUNDANT = 1e-9


class WaldTest(NamedTuple):
    """An F test that some combinations of the coefficients are zero, or have given values."""

    statistic: float
    df: int  # the independent combinations
    dof: float  # of the covariance
    p_value: float


class Inference:
    """`terms` gives the positions of the coefficients of each term, such as a factor."""

    def __init__(
        self,
        table: pd.DataFrame,
        covariance: Floats,
        terms: Mapping[str, Ints],
        dof: float,
        clustered: bool,
    ) -> None:
        self.table, self.covariance, self.terms = table, covariance, terms
        self._dof, self._clustered = dof, clustered

    def test(self, hypothesis: Any, value: Any = 0.0) -> WaldTest:
        """Test the coefficients that are named, or else a matrix of contrasts."""
        estimates, estimable = self.table.estimate.to_numpy(), self.table.estimable.to_numpy()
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
                lost = self.table.index[used & ~estimable].tolist()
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
        if name in self.terms:
            return self.terms[name]
        if name in self.table.index:
            return np.flatnonzero(self.table.index == name)
        near = get_close_matches(name, [*self.terms, *self.table.index], 3) or [*self.terms][:8]
        raise ValueError(
            f"The model has no term or coefficient {name!r}. It has, for example, {near}."
        )

    def _contrasts(self, given: Any) -> Floats:
        """Return a column for each coefficient. The intercepts' may have been left out."""
        names = self.table.index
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
        slopes[self.terms.get(INTERCEPT, [])] = False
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
