"""The one driver: every model on every engine runs these rounds."""

from dataclasses import replace
from typing import Any

from quorumfit.contracts import Fit, Model, Outcome, Panel, Question

#: Fits settle in a handful of rounds; only small, awkward data comes near this.
MAX_REFINEMENTS = 200


def fit_by_quorum(
    model: Model[Fit], panel: Panel, *, refine: bool, with_mask: bool
) -> Outcome[Fit]:
    """Propose, vote and refine; without `refine`, the paper's Algorithm 1."""
    surveys = panel.ask(model.survey(), "survey")
    proposals = panel.ask(model.propose(surveys), "propose")
    unsettled: Question[Any] | None = None
    if refine:
        ballots = panel.ask(model.nominate(proposals), "vote")
        unsettled = model.elect(ballots)
        for _ in range(MAX_REFINEMENTS):
            unsettled = model.refine(panel.ask(unsettled, "refine"))
            if unsettled is None:
                break
    else:
        model.fuse(proposals)
    outcome = model.conclude(panel.ask(model.audit(with_mask), "audit"))
    if unsettled is None:
        return outcome
    note = (
        f"The fit was still moving after {MAX_REFINEMENTS} rounds of refinement, so its last "
        "digits are uncertain. The data may hold two rival fits; a lower max_outliers settles it."
    )
    return replace(outcome, notes=[*outcome.notes, note])
