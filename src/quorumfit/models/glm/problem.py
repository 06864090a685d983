"""What every round of one fit shares."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from quorumfit.contracts import Flags, Floats, Shard
from quorumfit.models.design import Design
from quorumfit.models.frame import Chunk, Frame
from quorumfit.models.glm.family import Family, NumericFamily
from quorumfit.models.sampling import Sampler

#: A target's value is an atom when this share of the rows has it, and twice as many as have the
#: values next to it. Smaller atoms cannot hold a majority together with the rows near them.
_ATOM = 0.15
#: The sites' matrices take 80 MB at most.
_MOST_MOMENTS = 10_000_000


@dataclass(frozen=True)
class Settings:
    """The estimator's parameters."""

    family: Family
    n_targets: int
    fit_intercept: bool
    alpha: float | None  # None is the default prior of a classifier, which is free of units
    max_outliers: float
    fusion: str
    refine: bool
    always_trim: bool = False
    label_noise: bool | Literal["auto"] = False
    class_weights: Floats | Literal["balanced"] | None = None  # (n_targets, n_classes)
    site_effects: bool = False
    weight_kind: str = "frequency"

    @property
    def has_log_link(self) -> bool:
        return self.is_numeric and not self.family.is_quadratic

    @property
    def has_copies(self) -> bool:
        return self.weight_kind == "frequency"

    @property
    def has_precisions(self) -> bool:
        """Whether a weight says how precise a row is. One label is as precise as another."""
        return self.weight_kind == "precision" and self.is_numeric

    @cached_property
    def is_numeric(self) -> bool:
        return isinstance(self.family, NumericFamily)

    @property
    def screens_leverage(self) -> bool:
        return self.refine and self.max_outliers > 0 and not self.always_trim


@dataclass(frozen=True)
class Ties:
    """The values that many targets share, such as 0 or a cap. They say nothing of the noise."""

    atoms: Floats
    share: float  # of the rows that are at an atom
    step: float  # to which the targets were rounded, or 0
    blur: float = 0.0  # the same, in a typical row's residual
    least_scale: float = 0.0  # of the noise

    @classmethod
    def of(cls, values: Floats, weights: Floats, family: Any) -> "Ties":
        """Read a weighted sample of targets."""
        is_admitted = family.admits(values)
        values, weights = values[is_admitted], weights[is_admitted]
        distinct, at = np.unique(values, return_inverse=True)
        shares = np.pad(np.bincount(at, weights) / weights.sum(), 1)
        is_atom = shares[1:-1] > np.maximum(_ATOM, 2 * np.maximum(shares[:-2], shares[2:]))
        is_rounded = len(distinct) > 1 and 2 * np.sum(~is_atom) < np.sum(~is_atom[at])
        step = np.sort(np.diff(distinct))[len(distinct) // 10] if is_rounded else 0.0
        blur, least_scale = step, 0.0
        if family.is_quadratic:
            is_atom &= len(distinct) > 1
        else:
            step = step or family.quantum  # A sample of rare events can be all zeros.
            blur = step / family.deviations(family.linearized(np.median(values)[None, None]))[0]
            if distinct[0] == 0:  # Then one event is never far from a small mean.
                least_scale = family.quantum / family.deviations(-np.inf)
        share = float(shares[1:-1] @ is_atom)
        return cls(distinct[is_atom], share, float(step), float(blur), float(least_scale))


NO_TIES = Ties(np.empty(0), 0.0, 0.0)


@dataclass(frozen=True)
class Problem:
    """The agreed frame and design. Weights count in rows, and targets are in the frame's units."""

    settings: Settings
    frame: Frame
    design: Design
    sampler: Sampler
    row_weight: float  # in the user's unit of weight
    n_rows: float  # of all shards, roughly
    ties: Ties

    @property
    def weight_unit(self) -> float:
        """The user's weight of a row that counts once in the sums."""
        return self.frame.precision_unit or self.row_weight

    def chunks(self, shard: Shard, on_sample: bool = False) -> Iterator[Chunk]:
        frame = self.frame
        for chunk in (
            [self.sampler.draw_weighted(shard, frame)] if on_sample else frame.chunks(shard)
        ):
            if self.row_weight != 1:
                chunk.weights[:] /= self.row_weight
            yield chunk

    @cached_property
    def n_moments(self) -> int:
        """The order of the matrix by which a bundled site is judged, or 0 if there are none.

        Sites are compared on all numbers' slopes only if they have the rows to show them.
        """
        bundles, width = self.sampler.layout.bundles, self.design.width
        if not (bundles and self.settings.max_outliers):
            return 0
        size = bundles[-1] * self.settings.n_targets * self.settings.family.n_predictors * width**2
        return 2 + (width if self.n_rows > 2 * width * bundles[-1] and size < _MOST_MOMENTS else 1)

    def thinned(self, sample: Chunk) -> Flags:
        """Choose the rows for a start: so few at atoms that they are a third of all.

        More would be an exact fit.
        """
        share, family = self.ties.share, self.settings.family
        usable = np.ones(len(sample.z), dtype=bool)
        if self.settings.is_numeric:
            usable = family.admits(sample.targets[:, 0])  # type: ignore[attr-defined]
        if len(self.ties.atoms) == 0 or share < 1 / 3:
            return usable
        is_atom = np.isin(sample.targets[:, 0], self.ties.atoms)
        turns = np.floor(is_atom.cumsum() * max((1 - share) / share / 2, 0.01))
        return usable & (~is_atom | (np.diff(turns, prepend=-1) > 0))

    def resolution(self, theta: Floats) -> float:
        """Return the residual size that rounding alone explains. Below it, a fit is exact."""
        base, per_slope = self._rounding
        return base + float(np.abs(theta[1 : self.design.width]).dot(per_slope))

    @cached_property
    def _rounding(self) -> tuple[float, Floats]:
        """The error of a typical target, and of a typical cell of each number."""
        frame = self.frame
        offsets = np.append(
            frame.target_center[0] / frame.target_scale[0], frame.center / frame.scale
        )
        errors = 1e-10 + 2 * self.sampler.layout.precision * (1 + np.abs(offsets))
        return float(errors[0]), errors[1:]
