"""The one driver: every model on every engine runs these rounds."""

from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

from quorumfit.contracts import Answers, Check, CheckedModel, Fit, Model, Outcome, Panel, Question

#: Fits settle in a handful of rounds; only small, awkward data comes near this.
MAX_REFINEMENTS = 200
#: Candidates that are refined, at most, in search of a fit that passes its check.
_MOST_STARTS = 3
#: A penalty, or a robust loss, may leave a fit without signal this far behind a constant.
_SLACK = 0.05


@runtime_checkable
class CalibratedModel(Protocol):
    """A model that must see how rows lie around its fused estimate before it can flag any."""

    def measure(self) -> Question[Any] | None: ...

    def calibrate(self, misfits: Answers[Any]) -> None: ...


def fit_by_quorum(
    model: Model[Fit], panel: Panel, *, refine: bool, with_mask: bool
) -> Outcome[Fit]:
    """Propose, vote and refine; without `refine`, the paper's Algorithm 1."""
    # No name holds a round's answers, which for thousands of shards are most of the memory.
    proposing = model.propose(panel.ask(model.survey(), "survey"))
    if not refine:
        model.fuse(panel.ask(proposing, "propose"))
        if isinstance(model, CalibratedModel) and (question := model.measure()):
            model.calibrate(panel.ask(question, "measure"))
        return _with_flaw(model.conclude(panel.ask(model.audit(with_mask), "audit")))
    voting = model.nominate(panel.ask(proposing, "propose"))
    first = outcome = _refined(model, panel, model.elect(panel.ask(voting, "vote")), with_mask)
    for _ in range(_MOST_STARTS - 1):
        if not _flaw(outcome.check) or not isinstance(model, CheckedModel):
            break
        if (question := model.start_anew()) is None:
            break
        outcome = _refined(model, panel, question, with_mask)
    return _with_flaw(first) if _flaw(outcome.check) else outcome


def _refined(
    model: Model[Fit], panel: Panel, first: Question[Any], with_mask: bool
) -> Outcome[Fit]:
    question: Question[Any] | None = first
    for _ in range(MAX_REFINEMENTS):
        if question is not None:
            question = model.refine(panel.ask(question, "refine"))
            continue
        outcome = model.conclude(panel.ask(model.audit(with_mask), "audit"))
        if not isinstance(model, CheckedModel) or (question := model.resume()) is None:
            return outcome
    outcome = model.conclude(panel.ask(model.audit(with_mask), "audit"))
    note = (
        f"The fit was still moving after {MAX_REFINEMENTS} rounds of refinement, so its last "
        "digits are uncertain. The data may hold two rival fits; a lower max_outliers settles it."
    )
    return replace(outcome, notes=[*outcome.notes, note])


def _flaw(check: Check | None) -> str:
    """Say what is wrong with a finished fit, or nothing."""
    if check is None:
        return ""
    if not check.is_finite:
        return "its coefficients are not finite. Look for cells of absurd size"
    if check.outlier_share > check.max_outliers + 1e-9:
        return (
            f"it takes {check.outlier_share:.0%} of the rows for outliers, and max_outliers is "
            f"{check.max_outliers:g}. Look at the flagged rows: wrong cells in many columns, or "
            "several populations in one table, leave no clean majority"
        )
    if not check.r_squared > -_SLACK:
        return "a constant fits the rows that count better than it does"
    return ""


def _with_flaw(outcome: Outcome[Fit]) -> Outcome[Fit]:
    if not (flaw := _flaw(outcome.check)):
        return outcome
    return replace(outcome, notes=[*outcome.notes, f"Do not trust this fit unchecked: {flaw}."])
