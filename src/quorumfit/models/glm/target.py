"""What the coordinator remembers of one target between rounds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.models.design import Factor
from quorumfit.models.glm.estimate import Estimate
from quorumfit.models.glm.newton import NormalEquations
from quorumfit.models.glm.sums import Sums
from quorumfit.models.glm.weighting import LabelWeighting
from quorumfit.models.robust.quadratics import Quadratics
from quorumfit.numerics.anderson import Anderson

#: Features have long tails if this share of the rows lie in one: far more than normal ones would.
_IN_TAILS = 0.003


@dataclass(frozen=True)
class Sizes:
    """How much each shard's latest sums stand for."""

    n_rows: Floats  # the weight of the rows behind them
    to_whole: Floats  # the factor that makes a sample stand for its shard
    fraction: float  # and the further one that gives all samples their effective size
    credited: Floats  # its weight in the test of homogeneity


class Trial(NamedTuple):
    """Where a step began."""

    parameters: Floats
    step: Floats
    loss: float
    weight: float
    slope: float  # by which the objective would fall, if it were straight


class Target:
    """One target's estimate, and what the shards last said about it."""

    def __init__(self, estimate: Estimate, equations: NormalEquations, n_shards: int) -> None:
        self.estimate, self._n_shards = estimate, n_shards
        self.asked = estimate.weighting  # under which the latest sums were made
        self.drift = 0.0  # of the predictor, since the information was summed
        self.restart(equations)

    def restart(self, equations: NormalEquations) -> None:
        """Forget the shards' sums, which no longer bear on the estimate."""
        own_ridge = float(isinstance(self.estimate.weighting, LabelWeighting))
        self.equations = equations
        self.quadratics = Quadratics(equations, self._n_shards, own_ridge)
        self.sums: dict[int, Sums] = {}
        self.anderson, self._place = Anderson(), np.zeros(len(self.estimate.parameters))
        self.trial: Trial | None = None
        self.factor: Factor | None = None
        self.size = np.inf  # of the last step, in standard errors

    def accelerated(self, step: Floats, metric: Floats) -> Floats:
        """Extrapolate from the last steps, where those converge only linearly."""
        if self.size > 1:
            self.anderson.reset()
            return step
        improved = self.anderson.improve(self._place, step, metric)
        extras = self.estimate.extras + improved[self.equations.n_slopes :]
        step = improved if (extras >= 0).all() else step
        self._place = self._place + step
        return step

    def each(self, part: Callable[[Sums], float]) -> Floats:
        """Return one number a shard; 0 for one that has not been heard."""
        values = np.zeros(self._n_shards)
        values[list(self.sums)] = [part(sums) for sums in self.sums.values()]
        return values

    def pooled(self, part: Callable[[Sums], Any], shares: Floats) -> Any:
        return reduce(add, (shares[shard] * part(sums) for shard, sums in self.sums.items()))

    def table(self, shares: Floats) -> Floats:
        """Return the sum of the shards' histograms, each times its share."""
        table = np.zeros(self.asked.table_shape)
        for shard in np.flatnonzero(shares).tolist():
            if sums := self.sums.get(shard):
                np.add.at(table.reshape(-1), sums.table.bins, shares[shard] * sums.table.values)
        return table

    def tables(self) -> Floats:
        """Return the histogram of each shard that has been heard."""
        tables = np.zeros((len(self.sums), *self.asked.table_shape))
        for table, sums in zip(tables, self.sums.values(), strict=True):
            table.put(sums.table.bins, sums.table.values)
        return tables

    @property
    def has_long_tails(self) -> bool:
        """Whether some features do. Then a few rows carry much of every sum."""
        sums = self.sums.values()
        return sum(one.n_in_tails for one in sums) > _IN_TAILS * sum(one.n_counted for one in sums)

    def move(self, step: Floats) -> None:
        parameters = self.estimate.parameters + self.equations.in_frame(step)
        self.estimate = replace(self.estimate, parameters=parameters)
        self.quadratics.moved(step)

    def backtracks(self, loss: float, weight: float) -> bool:
        """Take back most of the last step if it raised the objective, and say whether it did."""
        trial, cost = self.trial, self.equations.cost
        if trial is None or trial.slope < 1e-4:
            return False
        # A step of least squares is exact, so only false scores can make a long one fail.
        if self.estimate.family.is_quadratic and self.size < 1:
            return False
        if abs(weight - trial.weight) > 1e-9 * weight:  # Other rows make it another objective.
            return False
        before = trial.loss + cost(trial.parameters)
        if (rise := loss + cost(self.estimate.parameters) - before * (1 + 1e-9)) <= 0:
            return False
        share = min(max(trial.slope / (2 * (trial.slope + rise)), 0.1), 0.5)  # A parabola's least.
        self.trial = trial._replace(step=share * trial.step, slope=share * trial.slope)
        self.move((share - 1) * trial.step)
        self.anderson.reset()
        return True
