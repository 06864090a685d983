"""Runs rounds on an engine, screens the replies, and remembers which shards let it down."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import PurePath
from typing import Any

import numpy as np

from quorumfit.contracts import Answer, Answers, BadReply, Engine, Question, QuorumError, Reply
from quorumfit.rounds.progress import watcher

#: A shard that fails this many rounds running, each with its retry, is asked no more.
_MAX_STRIKES = 3
_MOST_CAUSES = 20
#: If 40% of all shards are bad, most of so many are so three times in a million.
MOST_POLLED = 512


@dataclass(frozen=True)
class Fault:
    """Why a shard was left out of a round."""

    status: str
    reason: str
    error: BaseException | None = None


@dataclass(frozen=True)
class _Viewed:
    question: Question[Any]
    view: Callable[[Any], Any]

    def __call__(self, seated: Any) -> Any:
        return self.question(self.view(seated))


class Quorum:
    """The `Panel` of one fit."""

    def __init__(self, engine: Engine, labels: list[Any], timeout: float | None) -> None:
        self.n_rounds = 0
        self.bytes_sent = 0
        self.faults: dict[int, Fault] = {}  # each shard's latest
        self.n_rows: Mapping[int, int] = {}
        self.verified = True  # False when `n_rows` rests on the shards' own word
        self.in_process = False  # True when no machine or network stands between us and a shard
        self.view: Callable[[Any], Any] | None = None  # makes a `Shard` of what was seated
        self._engine = engine
        self.labels = labels
        self._timeout = timeout
        self._shards: dict[int, Any] = {}
        self._strikes: Counter[int] = Counter()

    def seat(self, shards: Mapping[int, Any], n_rows: Mapping[int, int] | None) -> None:
        self._shards = dict(shards)
        self.n_rows = n_rows or {}

    def relabel(self, labels: list[Any], moved: Mapping[int, int]) -> None:
        self.labels = labels
        self.faults = {new: self.faults[old] for old, new in moved.items()}
        self._strikes.clear()

    def errors(self) -> list[BaseException]:
        return [fault.error for fault in self.faults.values() if fault.error]

    def ask(self, question: Question[Answer], stage: str) -> Answers[Answer]:
        self.n_rounds += 1
        is_poll = len(self._shards) > MOST_POLLED and getattr(question, "is_poll", False)
        sizes = self._poll() if is_poll else self._sizes()
        replies = self._hear(question, sizes, stage)
        # A poll can lack a majority by chance, so only all shards can show that there is none.
        if is_poll and 2 * len(_usable(replies)) <= len(sizes):
            is_poll, sizes = False, self._sizes()
            replies |= self._hear(question, [key for key in sizes if key not in replies], stage)
        good = _usable(replies)
        for key, reply in replies.items():
            self._book(key, reply, stage)
        if not is_poll and 2 * len(good) <= len(self.labels):
            raise self._no_majority(replies, len(good), stage)
        n_rows = np.array([sizes[key] for key in good], dtype=np.float64)
        return Answers(good, [replies[key].answer for key in good], n_rows, self.verified)

    def _hear(self, question: Question[Any], keys: Iterable[int], stage: str) -> dict[int, Reply]:
        """Ask some shards, and those that fail once more."""
        replies = self._collect(question, {key: self._shards[key] for key in keys}, stage)
        failed = {key: self._shards[key] for key in replies if replies[key].status == "failed"}
        return replies | self._collect(question, failed, stage) if failed else replies

    def _sizes(self) -> dict[int, float]:
        return {key: self.n_rows.get(key, 0) for key in self._shards}

    def _poll(self) -> dict[int, float]:
        """Choose shards evenly by their rows, and say how many rows each one stands for.

        A shard that may have overstated its size is no likelier to be chosen for that.
        """
        keys, sizes = np.array([*self._sizes().items()]).T
        chances = sizes if self.verified else sizes > 0
        ends = np.cumsum(chances) * (MOST_POLLED / max(chances.sum(), 1))
        # Each equal stretch has a lot of its own, or shards that alternate could all be missed.
        lots = np.arange(MOST_POLLED) + np.random.default_rng(0).random(MOST_POLLED)
        chosen, hits = np.unique(np.searchsorted(ends[:-1], lots), return_counts=True)
        n_rows = hits * sizes[chosen] / np.diff(ends, prepend=0)[chosen].clip(1e-300)
        return dict(zip(keys[chosen].tolist(), n_rows.tolist(), strict=True))

    def _collect(
        self, question: Question[Any], shards: Mapping[int, Any], stage: str
    ) -> dict[int, Reply]:
        task = question if self.view is None else _Viewed(question, self.view)
        replies = self._engine.map(task, shards, self._timeout, self._ticker(stage, shards))
        self.bytes_sent += len(shards) * payload_bytes(question)
        # A lone shard of our own cannot lie, and any fault of its arithmetic reaches the audit.
        is_screened = not self.in_process or len(self.labels) > 1 or stage == "audit"
        for key, reply in replies.items():
            if reply.status == "ok":
                try:
                    if is_screened:
                        question.screen(reply.answer, self.n_rows.get(key))
                    self.bytes_sent += payload_bytes(reply.answer)
                except Exception as error:
                    cause = error if isinstance(error, BadReply) else "it is malformed"
                    replies[key] = Reply("failed", error=BadReply(cause))
        return replies

    def _ticker(self, stage: str, shards: Mapping[int, Any]) -> Callable[[], None]:
        progress, done = watcher.get(), count(1)
        if progress is None:
            return lambda: None
        return lambda: progress(stage, self.n_rounds, next(done), len(shards))

    def _book(self, key: int, reply: Reply, stage: str) -> None:
        if reply.status == "ok":
            self._strikes.pop(key, None)
            return
        self._strikes[key] += 1
        self.faults[key] = Fault(reply.status, f"{self._cause(reply)} ({stage} round)", reply.error)
        if reply.status == "late" or self._strikes[key] >= _MAX_STRIKES:
            del self._shards[key]

    def _cause(self, reply: Reply) -> str:
        if reply.status == "late":
            return f"no reply within {self._timeout:g} s" if self._timeout else "its worker froze"
        if isinstance(reply.error, BadReply):
            return f"its reply failed screening: {reply.error}"
        if type(reply.error).__module__.startswith("quorumfit"):
            return str(reply.error)
        error = reply.error
        if isinstance(error, OSError) and error.filename:  # A saved model keeps no folder's name.
            return f"{type(error).__name__}: {error.strerror}: {PurePath(str(error.filename)).name}"
        return f"{type(error).__name__}: {error}"

    def _no_majority(self, replies: dict[int, Reply], n_good: int, stage: str) -> BaseException:
        errors = [reply.error for reply in replies.values()]
        common = len({type(error) for error in errors}) == 1 and errors[0]
        if common and not isinstance(common, BadReply | QuorumError):
            return common
        causes = [f"  {self.labels[key]}: {fault.reason}" for key, fault in self.faults.items()]
        if len(causes) > _MOST_CAUSES:
            causes[_MOST_CAUSES:] = [f"  and {len(causes) - _MOST_CAUSES:,} more"]
        return QuorumError(
            f"Only {n_good} of {len(self.labels)} shards gave a usable reply in the {stage} "
            "round, and a fit needs a majority. Mend or remove these:\n" + "\n".join(causes)
        )


def _usable(replies: Mapping[int, Reply]) -> list[int]:
    return sorted(key for key, reply in replies.items() if reply.status == "ok")


def payload_bytes(message: Any) -> int:
    """Count the numbers that a message carries, without the cost of serialising it."""
    total, parts = 0, [message]
    for part in parts:
        kind = type(part)
        if kind is np.ndarray:
            total += part.nbytes
        elif kind is float or kind is int or kind is bool:
            total += 8
        elif hasattr(kind, "__dataclass_fields__"):
            parts += vars(part).values()
        elif isinstance(part, (list, tuple)):
            parts += part
        elif kind is dict:
            parts += part.items()
        elif part is not None:
            total += len(part) if kind is str else 8
    return total
