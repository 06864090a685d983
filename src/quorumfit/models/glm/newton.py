"""The penalised normal equations of one target."""

from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from quorumfit.contracts import Flags, Floats
from quorumfit.models.design import Design, Factor, Positions
from quorumfit.models.glm.family import Family
from quorumfit.models.glm.multinomial import Multinomial

#: It keeps the coefficients of separable classes finite when there is no other penalty.
_LEAST_RIDGE = 1e-5
#: The standard error, in scales, of a slope that no row has shown.
_VAST = 1e3


class NormalEquations:
    """Scores, information and steps are in the `basis` of the numbers; parameters never are."""

    def __init__(
        self, design: Design, family: Family, ridge: Floats, basis: Floats | None = None
    ) -> None:
        self.design = design if basis is None else design.rebased(basis)
        self.family, self.ridge, self.basis = family, ridge, basis
        self.n_slopes = family.n_predictors * len(design)
        self.size = self.n_slopes + family.n_extras
        self._offsets = len(design) * np.arange(family.n_predictors)
        self.rounding = self._repeated(self.design.rounding)
        self.order = self._of_each(self.design.sparse)

    def with_ridge(self, ridge: Floats) -> "NormalEquations":
        changed = NormalEquations(self.design, self.family, ridge)
        changed.basis = self.basis
        return changed

    @cached_property
    def _change(self) -> Floats | None:
        """The matrix that turns a step in the basis into one of the parameters."""
        if self.basis is None:
            return None
        one = block_diag(self.basis, np.eye(len(self.design) - self.design.width))
        return block_diag(*[one] * self.family.n_predictors, np.eye(self.family.n_extras))

    @cached_property
    def _frame_penalty(self) -> Floats | None:
        ridge, coupling = self.ridge, np.ones((1, 1))
        if isinstance(self.family, Multinomial):
            least = np.full(len(ridge), _LEAST_RIDGE * (self.basis is None))
            ridge, coupling = np.maximum(ridge, least), self.family.logits.T @ self.family.logits
        if not ridge.any():
            return None
        penalty, terms = np.zeros((len(self.rounding),) * 2), np.arange(len(ridge))
        for (a, b), strength in np.ndenumerate(coupling):
            penalty[self._offsets[a] + terms, self._offsets[b] + terms] = strength * ridge
        return penalty

    @cached_property
    def penalty(self) -> Floats | float:
        """What the ridge adds to the information."""
        if self._frame_penalty is None:
            return 0.0
        change = self._change
        return self._frame_penalty if change is None else change.T @ self._frame_penalty @ change

    def shrinkage(self, parameters: Floats) -> Floats:
        """Return what the ridge takes off the score."""
        if self._frame_penalty is None:
            return np.zeros(len(parameters))
        pull = self._frame_penalty @ parameters
        return pull if self._change is None else pull @ self._change

    def cost(self, parameters: Floats) -> float:
        """Return what the ridge adds to the loss."""
        penalty = self._frame_penalty
        return 0.0 if penalty is None else float(parameters @ penalty @ parameters / 2)

    def in_frame(self, steps: Floats) -> Floats:
        """Restate a step, or several as columns, as a change of the parameters."""
        return steps if self._change is None else self._change @ steps

    def information_in_frame(self, information: Floats) -> Floats:
        if self._change is None:
            return information
        back = np.linalg.inv(self._change[: len(information), : len(information)])
        return back.T @ information @ back

    def calibration_axes(self, parameters: Floats) -> Floats:
        """Return, as rows, the steps that shift each predictor, and one that stretches them all."""
        axes = np.zeros((len(self._offsets) + 1, self.size))
        axes[np.arange(len(self._offsets)), self._offsets] = 1
        axes[-1] = parameters if self._change is None else np.linalg.solve(self._change, parameters)
        axes[-1, self._offsets], axes[-1, self.n_slopes :] = 0, 0
        axes[-1] /= max(np.linalg.norm(axes[-1]), 1e-300)
        return axes

    def factor(self, matrix: Floats, extras: Flags | None = None, natural: bool = False) -> Factor:
        """Factor a matrix over the free terms of every predictor, and over some of the extras."""
        order = self._of_each(self.design.natural) if natural else self.order
        if extras is not None:
            order = np.append(order, self.n_slopes + np.flatnonzero(extras))
        return Factor.of(matrix, order, self.rounding)

    def step(
        self, parameters: Floats, score: Floats, information: Floats, most: Floats
    ) -> tuple[Floats, Factor]:
        """Return Newton's step, which keeps the extras between 0 and `most`."""
        matrix, score = information + self.penalty, score - self.shrinkage(parameters)
        if not self.family.n_extras:
            factor = self.factor(matrix)
            return factor.solve(score), factor
        extras, loose = parameters[self.n_slopes :], np.ones(self.family.n_extras, dtype=bool)
        held = np.zeros(len(parameters))
        while True:
            factor = self.factor(matrix, loose)
            step = held + factor.solve(score - matrix @ held)
            wanted = extras + step[self.n_slopes :]
            outside = loose & ((wanted < 0) | (wanted > most))
            if not outside.any():
                return step, factor
            held[self.n_slopes :][outside] = (wanted.clip(0, most) - extras)[outside]
            loose &= ~outside

    def slope_errors(self, factor: Factor) -> Floats:
        """Return a root of the numbers' covariance at unit dispersion, summed over predictors."""
        width, n_predictors = self.design.width, self.family.n_predictors
        is_number = factor.order % len(self.design) < width
        last = int(np.count_nonzero(is_number | (factor.order >= self.n_slopes)))
        roots = self.in_frame(factor.whitener(last))[: self.n_slopes]
        roots = np.hstack(list(roots.reshape(n_predictors, len(self.design), -1)[:, :width]))
        return np.array(np.linalg.qr(roots.T, mode="r")).T if roots.shape[1] > width else roots

    def unseen(self, factor: Factor, information: Floats) -> Floats:
        """Return, as columns, vast errors along the numbers' directions that no row has shown."""
        width = self.design.width
        if not (is_number := factor.aliases < width).any():
            return np.empty((width, 0))
        blind = self.in_frame(factor.blind_directions(information)[is_number].T)
        # A true alias stays unseen in far rows too, but for the rounding of its cells.
        return _VAST * blind[:width] * ~blind[width:].any(axis=0)

    def _of_each(self, terms: Positions) -> Positions:
        return terms if len(self._offsets) == 1 else np.add.outer(terms, self._offsets).ravel()

    def _repeated(self, values: Floats) -> Floats:
        if len(self._offsets) == 1 and not self.family.n_extras:
            return values
        return np.append(np.tile(values, len(self._offsets)), np.zeros(self.family.n_extras))
