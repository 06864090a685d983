"""The coordinator's side: fuse the shards' estimates into one learner."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from sklearn.base import clone

from quorumfit.contracts import Answers, Floats, Outcome, QuorumError, Tally
from quorumfit.models.learner.design import Design
from quorumfit.models.learner.families import Parts, flatten
from quorumfit.models.learner.questions import Audit, Estimate, Learn, Setting
from quorumfit.models.sampling import Sampler
from quorumfit.models.survey import Sketch, Survey

_SURVEY_ROWS = 64
# An estimate this many times as far from the fused one as is usual is reported as outvoted.
_FAR = 10


@dataclass(frozen=True)
class LearnerFit:
    """The fused learner, and how to present rows to it."""

    learner: Any
    design: Design
    distances: Floats  # of each shard's estimate from the fused one; NaN where it gave none


class LearnerModel:
    """Algorithm 1: each shard that gives an estimate has one vote, whatever its size."""

    def __init__(
        self, learner: Any, setting: Setting, fusion: str, n_shards: int, seed: int
    ) -> None:
        self._learner = learner
        self._setting = setting
        self._fusion = fusion
        self._survey = Survey(Sampler(setting.layout, _SURVEY_ROWS, seed), n_shards)
        self._distances = np.full(n_shards, np.nan)
        self._rejected: dict[int, str] = {}

    def survey(self) -> Survey:
        return self._survey

    def propose(self, surveys: Answers[Sketch]) -> Learn:
        frame = self._survey.agree(surveys)
        self._sizes = (
            np.abs(frame.center) + frame.scale,
            np.abs(frame.target_center) + frame.target_scale,
        )
        return Learn(self._setting, self._learner)

    def fuse(self, proposals: Answers[Estimate]) -> None:
        self._heard = set(proposals.shards)
        voters = self._alike(proposals)
        shards = np.array(proposals.shards)[voters]
        estimates = [proposals.values[j] for j in voters]
        family = self._setting.family
        parts, distances = family.fuse([estimate.parts for estimate in estimates], self._fusion)
        self._fused = family.write(self._blank(), parts, estimates[distances.argmin()].helpers)
        cutoffs = sorted(estimate.cutoff for estimate in estimates)
        self._cutoff = max(cutoffs[len(cutoffs) // 2], self._rounding() ** 2)
        self._distances[shards] = distances
        if self._fusion == "median":
            far = _outvoted(distances, proposals.n_rows[voters], parts)
            reason = "its estimate lies far from the others', and was outvoted"
            self._rejected |= dict.fromkeys(shards[far].tolist(), reason)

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
        return Outcome(fit, tallies, self._rejected)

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

    def _rounding(self) -> float:
        """Return the distance from the model that rounding alone explains, in an exact fit."""
        numbers, targets = self._sizes
        size = (targets if len(targets) else numbers).max(initial=0)
        return min(max(1e-12, 16 * self._setting.layout.precision) * size, 1e150)


def _outvoted(distances: Floats, n_rows: Floats, fused: Parts) -> Any:
    # A small shard's estimate strays further for no fault of its own.
    strays = distances * np.sqrt(np.minimum(n_rows / max(np.median(n_rows), 1), 1))
    rounding = 1e-6 * np.abs(flatten(fused[:1])).max()
    return strays > max(_FAR * np.median(distances), rounding)
