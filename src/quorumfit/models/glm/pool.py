"""A fit as a stream keeps it: a quadratic model of its rows' loss."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from quorumfit.contracts import Flags, Floats, Ints
from quorumfit.models.frame import Frame
from quorumfit.models.glm.estimate import Estimate
from quorumfit.models.glm.fit import GlmFit, NoiseShape
from quorumfit.models.glm.weighting import ResidualWeighting
from quorumfit.models.robust.residuals import VarianceFunction

#: A fit this far from the typical one is absurd anyway, and clipping it prevents overflow.
_ABSURD = 1e30


@dataclass(frozen=True)
class Pool:
    """What is needed to go on from a fit. Its matrices are sparse, so levels cost little."""

    frame: Frame
    estimates: tuple[Estimate, ...]
    informations: tuple[Any, ...]  # one a target
    meats: tuple[Any, ...]
    ridges: Floats
    seen: Flags
    dof: float  # of the residuals
    scale: float  # in the frame's units
    noise_shape: NoiseShape | None

    @classmethod
    def of(cls, fit: GlmFit) -> "Pool":
        meats = list(fit.informations)
        if fit.estimates[0].family.n_predictors == 1:
            for at, (predictor, ridge) in enumerate(zip(fit.predictors, fit.ridges, strict=True)):
                bread = meats[at] + np.diag(ridge)
                meats[at] = bread @ np.nan_to_num(predictor.covariance) @ bread * (meats[at] != 0)
        first = fit.predictors[0]
        return cls(
            frame=fit.frame,
            estimates=fit.estimates,
            informations=tuple(map(sparse.csr_array, fit.informations)),
            meats=tuple(map(sparse.csr_array, meats)),
            ridges=fit.ridges,
            seen=first.seen,
            dof=first.dof,
            scale=fit.scale / first.unit,
            noise_shape=fit.noise_shape,
        )

    @property
    def weight(self) -> float:
        return self.dof + int(self.seen.sum())

    @property
    def slopes(self) -> Floats:
        return np.array([one.thetas.ravel() for one in self.estimates])

    def widened(self, positions: Ints, n_numbers: int, n_terms: int) -> "Pool":
        """Move the terms to `positions` among more of them. The new ones are unseen levels.

        In a formula's interactions, a new level also brings numbers that were zero until now.
        """
        cells = np.ones(len(positions)), (positions, np.arange(len(positions)))
        change, old = sparse.csr_array(cells, shape=(n_terms, len(positions))), self.frame
        center, scale, tied = np.zeros(n_numbers), np.ones(n_numbers), np.ones(n_numbers, bool)
        known = positions[1 : 1 + len(old.scale)] - 1
        center[known], scale[known], tied[known] = old.center, old.scale, old.tied
        return replace(
            self._changed(change, self.slopes, change, 1.0),
            frame=replace(old, center=center, scale=scale, tied=tied),
            ridges=self.ridges @ change.T,
            seen=(change @ self.seen > 0) | (np.arange(n_terms) <= n_numbers),
        )

    def restated(self, frame: Frame) -> "Pool":
        """Return the same in another frame."""
        own, size = self.frame, len(self.seen)
        if own is frame:
            return self
        with np.errstate(over="ignore"):
            ratio = (own.scale / frame.scale).clip(1 / _ABSURD, _ABSURD)
            shift = ((own.origin - frame.origin) / frame.scale).clip(-_ABSURD, _ABSURD)
            unit = min(own.target_scale[0] / frame.target_scale[0], _ABSURD)
            offset = np.clip(
                (own.target_origin - frame.target_origin)[0] / frame.target_scale[0],
                -_ABSURD,
                _ABSURD,
            )
        numbers, terms = np.arange(1, 1 + len(ratio)), np.arange(size)
        diagonal = np.ones(size)
        diagonal[numbers] = ratio
        cells = (
            np.append(diagonal, shift),
            (np.append(terms, numbers), np.append(terms, 0 * numbers)),
        )
        slopes = self.slopes.reshape(len(self.estimates), -1, size) * unit / diagonal
        slopes[:, :, 0] += offset - slopes[:, :, numbers] @ shift
        slopes = slopes.reshape(len(slopes), -1).clip(-_ABSURD, _ABSURD)
        moved = self._changed(sparse.csr_array(cells), slopes, None, unit)
        estimates, shape = moved.estimates, self.noise_shape
        if isinstance(weighting := estimates[0].weighting, ResidualWeighting):
            variance = VarianceFunction(
                weighting.variance.fitted * unit + offset, weighting.variance.scales * unit
            )
            weighting = replace(
                weighting, variance=variance, resolution=weighting.resolution * unit
            )
            estimates = (replace(estimates[0], weighting=weighting),)
            shape = shape and replace(shape, fitted=shape.fitted * unit + offset)
        moved = replace(moved, frame=frame, estimates=estimates, noise_shape=shape)
        return replace(moved, ridges=self.ridges * diagonal**2, scale=self.scale * unit)

    def _changed(self, change: Any, slopes: Floats, of_slopes: Any, unit: float) -> "Pool":
        """Apply a change of the terms to the matrices and, if one is given, to the slopes."""
        if (n_predictors := self.estimates[0].family.n_predictors) > 1:
            change = sparse.block_diag([change] * n_predictors, format="csr")
        # 64-bit indices would spread to every product, and add a third to its size.
        change.indices, change.indptr = change.indices.astype("i4"), change.indptr.astype("i4")
        slopes = slopes if of_slopes is None else slopes @ change.T
        pairs = zip(self.estimates, slopes, strict=True)
        return replace(
            self,
            estimates=tuple(
                replace(one, parameters=np.append(own, one.extras)) for one, own in pairs
            ),
            informations=tuple(change @ one @ change.T for one in self.informations),
            meats=tuple(change @ one @ change.T * unit**2 for one in self.meats),
        )
