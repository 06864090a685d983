"""Makes shards misbehave, wherever an engine runs them."""

import os
import signal
import time
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path

import numpy as np

from quorumfit.estimators import base

GARBLES = ("nan", "huge", "flipped", "noise", "tiny", "reversed", "shape", "none", "lost")


@dataclass
class Tagged:
    """A shard that knows its position."""

    key: int
    shard: object

    @property
    def inputs(self):
        return getattr(self.shard, "inputs", ())


@dataclass
class Sabotaged:
    task: object
    fault: object
    turn: int

    def __call__(self, tagged):
        return self.fault(lambda: self.task(tagged.shard), tagged.key, self.turn)


def sabotage(monkeypatch, fault):
    """Run every task of later fits as `fault(compute, shard's position, number of the call)`."""
    open_engine = base.open_engine

    def open_sabotaged(*arguments):
        engine, tags, calls = open_engine(*arguments), {}, []
        honest_map = engine.map

        def map_(task, shards, *rest):
            calls.append(task)
            tagged = {k: tags.setdefault((k, id(s)), Tagged(k, s)) for k, s in shards.items()}
            return honest_map(Sabotaged(task, fault, len(calls)), tagged, *rest)

        engine.map = map_
        return engine

    monkeypatch.setattr(base, "open_engine", open_sabotaged)


@dataclass
class Strike:
    """Does one thing to one shard: in one call or in all, and with a `marker` file only once."""

    action: str
    key: int
    turn: int | None = None
    marker: Path | None = None

    def __call__(self, compute, key, turn):
        if key != self.key or self.turn not in (None, turn):
            return compute()
        if self.marker:
            if self.marker.exists():
                return compute()
            self.marker.write_text(str(os.getpid()))
        if self.action == "raise":
            raise OSError("the disk is on fire")
        if self.action == "unpicklable":
            return Bomb()
        if self.action == "hang":
            time.sleep(600)
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}[self.action])
        return compute()


@dataclass
class Together:
    first: Strike
    second: Strike

    def __call__(self, compute, key, turn):
        return self.first(lambda: self.second(compute, key, turn), key, turn)


class Bomb:
    def __reduce__(self):
        return int, ("not a number",)


@dataclass
class Garble:
    """Spoils a share of the replies of every call, retries included."""

    how: str
    share: float = 0.3
    n_shards: int = 20

    def __call__(self, compute, key, turn):
        spoiled = np.random.default_rng(turn).permutation(self.n_shards)
        if key not in spoiled[: round(self.share * self.n_shards)]:
            return compute()
        rng = np.random.default_rng([key, turn])
        how = rng.choice(GARBLES) if self.how == "any" else self.how
        if how == "lost":
            raise ConnectionError("the reply was lost")
        change = {
            "nan": lambda x: x * np.nan,
            "huge": lambda x: x * 10**6,
            "tiny": lambda x: x * 1e-9,
            "reversed": lambda x: np.flip(x).copy() if np.ndim(x) else x,
            "flipped": lambda x: -x,
            "noise": lambda x: x + rng.normal(size=np.shape(x)) * (1 + np.abs(x)),
            "shape": lambda x: np.append(x, 1.0),
        }
        return None if how == "none" else altered(compute(), change[how])


def altered(answer, change):
    """Apply `change` to every float and array of floats in an answer."""
    if is_dataclass(answer):
        parts = {f.name: altered(getattr(answer, f.name), change) for f in fields(answer)}
        return replace(answer, **parts)
    if type(answer) is tuple:
        return tuple(altered(part, change) for part in answer)
    if isinstance(answer, float) or getattr(answer, "dtype", None) == np.float64:
        with np.errstate(all="ignore"):
            return change(answer)
    return answer


def error(model, case):
    return np.linalg.norm([model.intercept_, *(model.coef_ - case.truth)])


def oracle_error(case, shards):
    """The error of least squares on the clean rows of these shards."""
    rows = ~case.outlier & np.isin(case.shard, shards)
    design = np.column_stack([np.ones(rows.sum()), case.X[rows]])
    return np.linalg.norm(np.linalg.lstsq(design, case.y[rows])[0] - [0, *case.truth])
