"""The coordinator's side: fuse the shards' estimates into one learner."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from scipy.special import chdtri
from sklearn.base import clone

from quorumfit.contracts import Answers, Flags, Floats, Outcome, QuorumError, Tally
from quorumfit.models.learner.design import Design
from quorumfit.models.learner.families import Linear, Parts, flatten, unflatten
from quorumfit.models.learner.questions import Audit, Estimate, Learn, Measure, Setting
from quorumfit.models.robust.homogeneity import Homogeneity
from quorumfit.models.robust.views import CLEAR
from quorumfit.models.sampling import Sampler
from quorumfit.models.survey import Sketch, Survey
from quorumfit.numerics.fusion import fuse_arrays
from quorumfit.numerics.quantiles import pooled_sketches

_SURVEY_ROWS = 64
# A median this many times as far out as the usual estimate is worse than no fusion at all.
_ASTRAY = 2
# Outliers in 30% of the rows make the lower quartile of squared residuals this many times as large.
_BY_OUTLIERS = 2.1
_MISLED = (
    "The columns' units hid some shards' errors from the median, so it was taken on standardised "
    "columns."
)


@dataclass(frozen=True)
class LearnerFit:
    """The fused learner, and how to present rows to it."""

    learner: Any
    design: Design
    distances: Floats  # of each shard's estimate from the fused one; NaN where it gave none


@dataclass(frozen=True)
class _Spread:
    """How the estimates lie around their median, in one metric."""

    distances: Floats
    rounding: float
    offset: float = 0.0  # of the median that was taken in raw units
    dof: float = 1.0  # in about how many directions the estimates spread

    @property
    def is_misled(self) -> bool:
        return self.offset > max(_ASTRAY * float(np.median(self.distances)), self.rounding)

    def outvoted(self, n_rows: Floats) -> Flags:
        # A small shard's estimate strays further for no fault of its own.
        strays = self.distances * np.sqrt(np.minimum(n_rows / max(np.median(n_rows), 1), 1))
        # A learner gives no standard errors, so the typical estimate shows what chance allows.
        usual, ones = max(float(np.median(self.distances)), 1e-300), np.ones(len(strays))
        with np.errstate(over="ignore", invalid="ignore"):
            statistics = np.fmin(strays / usual, 1e100) ** 2 * chdtri(self.dof, 0.5)
        test = Homogeneity(self.dof * ones, ones, ones, ones > 0, overdispersion=CLEAR)
        return (statistics > test.limits(statistics)) & (strays > self.rounding)


class LearnerModel:
    """Algorithm 1: each shard that gives an estimate has one vote, whatever its size."""

    def __init__(
        self,
        learner: Any,
        setting: Setting,
        terms: list[str],
        fusion: str,
        n_shards: int,
        seed: int,
    ) -> None:
        self._learner = learner
        self._setting = setting
        self._terms = terms
        self._fusion = fusion
        self._survey = Survey(Sampler(setting.layout, _SURVEY_ROWS, seed), n_shards)
        self._distances = np.full(n_shards, np.nan)
        self._rejected: dict[int, str] = {}
        self._notes: list[str] = []

    def survey(self) -> Survey:
        return self._survey

    def propose(self, surveys: Answers[Sketch]) -> Learn:
        self._frame = self._survey.agree(surveys)
        return Learn(self._setting, self._learner)

    def fuse(self, proposals: Answers[Estimate]) -> None:
        self._heard = set(proposals.shards)
        voters = self._alike(proposals)
        shards = np.array(proposals.shards)[voters]
        estimates = [proposals.values[j] for j in voters]
        family, own = self._setting.family, [estimate.parts for estimate in estimates]
        parts, distances = family.fuse(own, self._fusion)
        if self._fusion == "median":
            spread = self._standardized_spread(own, parts) or _Spread(distances, _rounding(parts))
            if spread.is_misled:
                parts, distances = _median_of(own, spread.distances), spread.distances
                self._notes.append(_MISLED)
            far = spread.outvoted(proposals.n_rows[voters])
            for at in np.flatnonzero(far):
                self._rejected[int(shards[at])] = f"{self._how(own[at], parts)}, and was outvoted"
        self._fused = family.write(self._blank(), parts, estimates[distances.argmin()].helpers)
        self._distances[shards] = distances
        self._notes += _unseen(self._terms, estimates)
        cutoffs = sorted(estimate.cutoff for estimate in estimates)
        self._cutoff = max(cutoffs[len(cutoffs) // 2], self._resolution() ** 2)
        self._own_quartile = float(np.median([estimate.quartile for estimate in estimates]))

    def measure(self) -> Measure | None:
        if self._cutoff == np.inf:
            return None
        return Measure(self._setting, self._survey.sampler, self._fused)

    def calibrate(self, misfits: Answers[Floats]) -> None:
        """Widen the cutoff where sites differ, since a shard's own fit shows only its own noise."""
        sizes, shares = pooled_sketches(misfits.values, np.ones(len(misfits.values)))
        if len(sizes) and self._own_quartile > 0:
            quartile = float(np.quantile(sizes, 0.25, weights=shares, method="inverted_cdf"))
            self._cutoff *= max(quartile / self._own_quartile / _BY_OUTLIERS, 1)

    def _cannot_refine(self, answers: Answers[Any]) -> NoReturn:
        raise TypeError("An arbitrary learner has no loss to vote with and no sums to refine.")

    nominate = elect = refine = _cannot_refine

    def audit(self, with_mask: bool) -> Audit:
        return Audit(self._setting, self._fused, self._cutoff, with_mask)

    def conclude(self, audits: Answers[Tally]) -> Outcome[LearnerFit]:
        # A shard on which the learner failed stays failed, though it can still count its rows.
        counted = zip(audits.shards, audits.values, strict=True)
        tallies = {shard: tally for shard, tally in counted if shard in self._heard}
        fit = LearnerFit(self._fused, self._setting.design, self._distances)
        rejected = {
            shard: f"{tally.n_outliers / tally.n_rows:.0%} of its rows are outliers"
            for shard, tally in tallies.items()
            if 2 * tally.n_outliers > tally.n_rows and len(self._distances) > 1
        }
        return Outcome(fit, tallies, rejected | self._rejected, self._notes)

    def _alike(self, proposals: Answers[Estimate]) -> list[int]:
        """Return the positions of the estimates that have the commonest shape."""
        shapes = [tuple(part.shape for part in one.parts) for one in proposals.values]
        [(usual, count)] = Counter(shapes).most_common(1)
        if 2 * count <= len(self._distances):
            raise QuorumError(
                f"Only {count} of {len(self._distances)} shards gave estimates of the same shape, "
                "and a fit needs a majority. Fix the model's size: n_components, for example, "
                "must be a whole number."
            )
        for shard, shape in zip(proposals.shards, shapes, strict=True):
            if shape != usual:
                self._rejected[shard] = "its estimate differs in shape from the others'"
        return [j for j, shape in enumerate(shapes) if shape == usual]

    def _blank(self) -> Any:
        blank, design = clone(self._learner), self._setting.design
        with suppress(AttributeError):  # a Pipeline takes these from its steps
            blank.n_features_in_ = design.n_features(self._setting.layout)
            if design.classes is not None:
                blank.classes_ = design.classes
        return blank

    def _standardized_spread(self, own: list[Parts], fused: Parts) -> _Spread | None:
        """Measure the estimates, and their median, free of the features' units and origins.

        In raw units, one coefficient's noise can hide any lie about another.
        """
        setting, units = self._setting, self._units
        with np.errstate(over="ignore", invalid="ignore"):
            restated = [setting.family.standardized(parts, *units) for parts in (fused, *own)]
            if not restated[0]:
                return None
            points = np.nan_to_num([flatten(parts) for parts in restated], nan=np.finfo(float).max)
            middle, distances = fuse_arrays(points[1:], "median")
            offset = float(np.linalg.norm(points[0] - middle))
            dof = _n_directions(points[1:] - middle, distances)
        return _Spread(distances, _rounding(unflatten(middle, restated[0])), offset, dof)

    @property
    def _units(self) -> tuple[Floats, Floats]:
        """The centre and scale of each of the learner's features."""
        frame, setting = self._frame, self._setting
        dummies = (0, setting.design.n_features(setting.layout) - len(frame.center))
        return np.pad(frame.center, dummies), np.pad(frame.scale, dummies, constant_values=1)

    def _how(self, own: Parts, fused: Parts) -> str:
        """Say in the user's units where a linear estimate differs most."""
        family = self._setting.family
        if not isinstance(family, Linear) or own[0].size != len(self._terms):
            return "its estimate lies far from the others'"
        with np.errstate(over="ignore", invalid="ignore"):
            theirs, ours = (
                flatten(family.standardized(one, *self._units)[:2]) for one in (own, fused)
            )
            at = int(np.nan_to_num(np.abs(theirs - ours)).argmax())
        if at == len(self._terms):
            return f"its own fit has {theirs[at]:.4g} for a typical row, not {ours[at]:.4g}"
        slope, usual = own[0].flat[at], fused[0].flat[at]
        return f"its own fit has {self._terms[at]} = {slope:.4g}, not {usual:.4g}"

    def _resolution(self) -> float:
        """Return the distance from the model that rounding alone explains, in an exact fit."""
        frame = self._frame
        targets = frame.target_center, frame.target_scale
        size = np.abs(targets if len(targets[0]) else (frame.center, frame.scale)).max(initial=0)
        return min(max(2e-12, 32 * self._setting.layout.precision) * size, 1e150)


def _unseen(terms: list[str], estimates: list[Estimate]) -> list[str]:
    """Name the features on which the shards that know nothing of them have the most votes."""
    shares = np.mean([estimate.varies != 0 for estimate in estimates], axis=0)
    names = [terms[at] for at in np.flatnonzero((shares > 0) & (shares <= 0.5))]
    more = f" and {len(names) - 5:,} more" * (len(names) > 5)
    note = (
        f"Half of the shards or more hold only one value of {', '.join(names[:5])}{more}, yet "
        "they vote on its parameters, which are therefore unreliable. Use fewer shards, or a "
        "Robust… estimator, which pools what the shards have seen."
    )
    return [note] if names else []


def _n_directions(offsets: Floats, distances: Floats) -> float:
    """Return the degrees of freedom of the nearer estimates' squared distances (Satterthwaite)."""
    near = offsets[distances <= np.median(distances)] / max(np.median(distances), 1e-300)
    products = np.nan_to_num(near @ near.T)
    return max(float(np.trace(products) ** 2 / max(np.vdot(products, products), 1e-300)), 1.0)


def _rounding(parts: Parts) -> float:
    """Return the distance between estimates that a learner's own tolerance explains."""
    return max(1e-6 * np.abs(parts[0]).max(), 1e-12 * np.abs(flatten(parts)).max())


def _median_of(estimates: list[Parts], distances: Floats) -> Parts:
    """A geometric median is the mean weighted by the reciprocals of the distances from it."""
    nearest = distances.min()
    weights = nearest / distances if 0 < nearest < np.inf else 1.0 * (distances == nearest)
    points = np.array([flatten(parts) for parts in estimates])
    return unflatten((weights / weights.sum()) @ points, estimates[0])
