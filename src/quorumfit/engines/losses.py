"""Tells a shard that brings its worker down from one that only happened to be there."""

from collections import Counter
from collections.abc import Collection
from typing import Literal

from quorumfit.contracts import QuorumError, Reply

Loss = Literal["died", "stalled"]

#: How long a new process may take to start and import, on top of any timeout.
STARTUP_SECONDS = 30.0
#: How far a worker may fall behind the others before its work starts again elsewhere.
GRACE_SECONDS = 3.0


def overdue(usual: float, n_restarts: int) -> float:
    """Return when to start a task again. One that is slow everywhere is tried ever more rarely."""
    return (GRACE_SECONDS + 1.5 * usual) * 2**n_restarts


def patience(timeout: float) -> float:
    """Return how long to wait for a worker that enforces `timeout` on its own tasks."""
    return timeout + max(timeout / 2, 0.5)


class Losses:
    """A shard that was on a lost worker runs once more, alone. A second loss is its own doing."""

    def __init__(self) -> None:
        self.suspects: set[int] = set()
        self.convicted: dict[int, Reply] = {}
        self._workers: Counter[Loss] = Counter()
        self._excused: set[int] = set()

    def record(self, keys: Collection[int], loss: Loss) -> dict[int, Reply]:
        """Note the loss of a worker that had these shards. Return the replies that it settles."""
        self._workers[loss] += 1
        if len(keys) != 1 or not self.suspects.issuperset(keys):
            self.suspects.update(keys)
            return {}
        killed = Reply("failed", error=QuorumError("two workers died while running it"))
        verdict = dict.fromkeys(keys, killed if loss == "died" else Reply("late"))
        self.convicted |= verdict
        return verdict

    def excuses(self, key: int, reply: Reply) -> bool:
        """Excuse one lateness after a loss, since the new worker has yet to load its kernels."""
        if reply.status != "late" or not self._workers or key in self._excused:
            return False
        self._excused.add(key)
        return True

    def notes(self) -> list[str]:
        """Say how many workers were lost."""
        return [
            f"{count} worker{'s' * (count > 1)} {loss} during the fit, and the work was given "
            "to others."
            for loss, count in self._workers.items()
        ]
