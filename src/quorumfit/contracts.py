"""The protocols and value types through which data, engines, models and the driver meet."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.integer[Any]]
Flags: TypeAlias = NDArray[np.bool_]

Answer = TypeVar("Answer")
Fit = TypeVar("Fit")

#: In place of a code, a level that the fitted model never saw. A missing cell is -1.
UNSEEN = -2


class QuorumError(RuntimeError):
    """Too few shards gave a usable reply for the fit to be trusted."""


class QuorumWarning(UserWarning):
    """Something that the user should know about a fit: rows or shards left out, an exact fit."""


class ParameterError(ValueError):
    """A parameter with a value that it cannot take. The command line shows it as its option."""

    def __init__(self, name: str, wanted: str, value: object) -> None:
        super().__init__(name, wanted, value)

    def __str__(self) -> str:
        return "{} must be {}, but it is {!r}.".format(*self.args)


class TooFewRows(ValueError):
    """There are not enough complete rows to determine a fit."""


class BadReply(Exception):
    """A reply that no honest shard could have sent."""


@dataclass(frozen=True)
class Block:
    """Encoded rows. The arrays may be the user's own, whole: `rows` says which ones are meant."""

    numbers: NDArray[np.floating[Any]]  # (N, n_numbers), float32 or float64, in any memory order
    codes: NDArray[np.int32]  # (N, n_categories), each cell's level; -1 is missing
    targets: Floats  # (N, n_targets); a class is its index, and NaN is missing
    weights: Floats | None  # (N,), not negative; None counts each row once
    rows: NDArray[np.intp]
    #: (N,), each row's site; -1 is one that the model has not seen. In a fit only a bundle has
    #: these: a shard of several sites, which is one block whose `rows` are ordered by site.
    sites: NDArray[np.int32] | None = None
    exposures: Floats | None = None  # (N,), by which each row's expected target is multiplied

    def runs(self, size: int, by_site: bool = False) -> Iterator[NDArray[np.intp]]:
        """Divide `rows` into runs of about this size, which on request hold whole sites."""
        starts: Any = range(0, len(self.rows), size)
        if by_site and self.sites is not None and len(starts) > 1:
            site_of = self.sites.item
            firsts = {
                bisect_left(self.rows, site_of(row), key=site_of) for row in self.rows[::size]
            }
            starts = sorted(firsts)
        return (self.rows[start:stop] for start, stop in pairwise([*starts, len(self.rows)]))


@dataclass(frozen=True)
class Derivation:
    """How a formula made a block's numbers, by their positions. The user's own are among them."""

    sources: tuple[tuple[int, tuple[int, ...]], ...] = ()  # a number, and those that it moves with
    hidden: tuple[int, ...] = ()  # these say nothing of how far out a row lies
    bent: tuple[int, ...] = ()  # the model is not linear in these, so only their cells can be far
    splines: tuple[int, ...] = ()  # these lie between 0 and 1, if often very near to 0
    n_unfitted: int = 0  # the last so many are no terms
    has_curves: bool = False  # splines or polynomials, which say little of rows beyond their own


@dataclass(frozen=True)
class Layout:
    """The shape of every block of one fit."""

    n_numbers: int
    n_levels: tuple[int, ...] = ()  # one count a category column
    n_targets: int = 0
    precision: float = float(np.finfo(np.float64).eps)  # relative rounding of the stored cells
    max_weight: float = 1.0  # no row weighs more; infinite when the weights are not in view
    bundles: tuple[int, ...] = ()  # each shard's first site, and then their count, if bundled
    is_dealt: bool = False  # the shards are arbitrary parts of one table, and no sites
    derivation: Derivation = Derivation()


class Shard(Protocol):
    """The rows that one node holds. It pickles, and loads its rows where it is asked."""

    def blocks(self) -> Iterator[Block]:
        """Yield all rows in order, a bounded number at a time."""

    def sample(self, size: int, seed: int) -> Block:
        """Return up to `size` rows spread over the shard, the same ones however it is stored."""


class Question(Protocol[Answer]):
    """What one round asks of every shard. It pickles, and its answer is a small summary.

    If it has a true attribute `is_poll`, a sample of very many shards may answer for all.
    """

    def __call__(self, shard: Any) -> Answer:
        """Compute the answer, where the shard's rows are."""

    def screen(self, answer: Answer, n_rows: int | None) -> None:
        """Raise if no honest shard of `n_rows` rows could have answered so.

        Any exception counts, so a screen need not guard against answers of the wrong type.
        """


@dataclass(frozen=True)
class Reply:
    """What came back from one shard."""

    status: Literal["ok", "failed", "late"]
    answer: Any = None
    error: BaseException | None = None


class Engine(Protocol):
    """Runs a function on shards. It knows no model."""

    def map(
        self,
        task: Callable[[Any], Any],
        shards: Mapping[int, Any],
        timeout: float | None,
        on_reply: Callable[[], None],
    ) -> dict[int, Reply]:
        """Return one reply a shard, under the same keys. A shard's fault never raises."""

    def close(self) -> None:
        """Release what the engine started, without waiting for stalled work."""


@dataclass(frozen=True)
class Answers(Generic[Answer]):
    """The screened answers of one round, in shard order whatever their order of arrival."""

    shards: list[int]  # the position of each shard that answered
    values: list[Answer]
    n_rows: Floats  # each one's size, incomplete rows included; in a poll, the rows it stands for
    verified: bool  # False when those sizes rest on the shards' own word


class Panel(Protocol):
    """The shards of one fit, as something to put questions to."""

    def ask(self, question: Question[Answer], stage: str) -> Answers[Answer]:
        """Run one round."""

    def seat(self, shards: Mapping[int, Any], n_rows: Mapping[int, int] | None) -> None:
        """Say what later rounds run on, by position, and the sizes if they are known."""

    def relabel(self, labels: list[Any], moved: Mapping[int, int]) -> None:
        """Start again with other shards, keeping the faults of the old positions in `moved`."""


@dataclass(frozen=True)
class Tally:
    """How one shard's rows fared under the final fit."""

    n_rows: int  # fitted rows, outliers included
    n_missing: int  # rows left out for a missing or infinite value
    n_outliers: int
    mask: NDArray[np.uint8] | None = None  # packed outlier flags, only for data in memory
    by_site: Ints | None = None  # (n_sites, 3): the three counts, in a bundle of several sites


@dataclass(frozen=True)
class SiteTallies:
    """How each site fared, where shards are bundles of them."""

    edges: Sequence[int]  # as in `Layout.bundles`
    counts: Ints  # (n_sites, 3): those of a `Tally`
    rejected: Mapping[int, str]


@dataclass(frozen=True)
class Check:
    """The figures by which the driver judges a finished fit."""

    is_finite: bool
    outlier_share: float
    max_outliers: float
    r_squared: float  # on the rows that count; negative if a constant would fit them better


@dataclass(frozen=True)
class Outcome(Generic[Fit]):
    """A finished fit, and what it says about each shard (by position)."""

    fit: Fit
    tallies: Mapping[int, Tally]
    rejected: Mapping[int, str] = field(default_factory=dict)  # set aside, with the reason
    notes: Sequence[str] = ()  # what the user must be told, in plain words
    check: Check | None = None
    sites: SiteTallies | None = None


class Model(Protocol[Fit]):
    """The coordinator's side of one fit. Each step reads a round's answers and asks the next."""

    def survey(self) -> Question[Any]:
        """Ask where each column lies and how widely it spreads."""

    def propose(self, surveys: Answers[Any]) -> Question[Any]:
        """Agree on a shared frame, and ask each shard for a high-breakdown fit in it."""

    def fuse(self, proposals: Answers[Any]) -> None:
        """Adopt the median (or mean) of the proposals: the paper's Algorithm 1."""

    def nominate(self, proposals: Answers[Any]) -> Question[Any]:
        """Choose candidates, and ask each shard to score them."""

    def elect(self, ballots: Answers[Any]) -> Question[Any]:
        """Adopt the winner, and ask for the sums that will improve it."""

    def refine(self, summaries: Answers[Any]) -> Question[Any] | None:
        """Take one step, and ask for more sums unless the estimate has settled."""

    def audit(self, with_mask: bool) -> Question[Any]:
        """Ask how each shard's rows fare under the adopted estimate."""

    def conclude(self, audits: Answers[Any]) -> Outcome[Fit]:
        """Return the fit in the user's units."""


@runtime_checkable
class CheckedModel(Model[Fit], Protocol[Fit]):
    """A model whose outcome has a `Check`, and which can go on if the fit is not yet good."""

    def resume(self) -> Question[Any] | None:
        """Ask for more sums, if the audit showed that the estimate had not settled after all."""

    def start_anew(self) -> Question[Any] | None:
        """Adopt another candidate, if there is one, since the fit failed its check."""


#: Told the stage, the round's number, and how many of its shards have replied out of how many.
Progress: TypeAlias = Callable[[str, int, int, int], None]
