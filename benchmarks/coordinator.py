"""The coordinator's share of a fit on many shards: python -m benchmarks.coordinator

A few hundred real shards answer each question, and every shard gets its own copy of one of those
answers. Only the time outside the shards' work counts: unpickling, screening and fusing.
"""

import argparse
import pickle
import time
import warnings

import numpy as np

from benchmarks.harness import print_table, run_python
from benchmarks.scale import make_rows
from quorumfit.contracts import Block, Layout, Reply
from quorumfit.data.memory import MemoryShard
from quorumfit.data.schema import Column, Schema
from quorumfit.engines.blas import single_threaded_blas
from quorumfit.rounds.driver import fit_by_quorum
from quorumfit.rounds.quorum import Quorum

N_REAL_SHARDS, SHARD_ROWS = 200, 2_000


class EchoEngine:
    """Asks each distinct shard once, and keeps the time that this takes."""

    def __init__(self):
        self.seconds = 0.0

    def map(self, task, shards, timeout, on_reply):
        start = time.perf_counter()
        packed = {shard: pickle.dumps(task(shard)) for shard in set(shards.values())}
        self.seconds += time.perf_counter() - start
        return {key: Reply("ok", pickle.loads(packed[shard])) for key, shard in shards.items()}


def coordinating(n_shards, n_features):
    from quorumfit import RobustRegression

    real = []
    for seed in range(N_REAL_SHARDS):
        rows = make_rows(SHARD_ROWS, n_features, seed).T
        no_codes = np.empty((SHARD_ROWS, 0), np.int32)
        block = Block(rows[:, :-1], no_codes, rows[:, -1:], None, np.arange(SHARD_ROWS))
        real.append(MemoryShard(block))
    schema = Schema(tuple(Column(f"x{at}") for at in range(n_features)), (Column("y"),))
    with warnings.catch_warnings(action="ignore"):
        RobustRegression(n_shards=3).fit(rows[:, :-1], rows[:, -1])

    def fit():
        engine, keys = EchoEngine(), range(n_shards)
        quorum = Quorum(engine, list(keys), None)
        quorum.seat({key: real[key % len(real)] for key in keys}, dict.fromkeys(keys, SHARD_ROWS))
        model = RobustRegression()._model(schema, Layout(n_features, (), 1), n_shards, 0)
        start = time.perf_counter()
        with single_threaded_blas():
            fit_by_quorum(model, quorum, refine=True, with_mask=False)
        seconds = time.perf_counter() - start - engine.seconds
        return {"seconds": seconds, "rounds": quorum.n_rounds, "bytes": quorum.bytes_sent}

    return fit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, nargs="+", default=[1_000, 10_000])
    parser.add_argument("--features", type=int, default=50)
    options = parser.parse_args()
    rows = []
    for n_shards in options.shards:
        result = run_python(coordinating, n_shards, options.features, repeats=0)
        if result.failure:
            raise SystemExit(result.failure)
        seconds, n_rounds, n_bytes = result.values.values()
        sizes = f"{result.extra_mb:,.0f}", n_rounds, f"{n_bytes / n_shards / 1e3:,.0f}"
        rows.append([f"{n_shards:,}", f"{seconds:.2f}", *sizes])
    print_table(["shards", "coordinator, s", "extra MB", "rounds", "kB a shard"], rows)


if __name__ == "__main__":
    main()
