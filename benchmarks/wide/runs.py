"""Runs the trials, each in a process of its own, and keeps their results."""

import hashlib
import json
import multiprocessing
import pickle
import signal
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import Result, limit_memory, run_r
from benchmarks.wide import trials
from benchmarks.wide.cases import Shape, n_components
from benchmarks.wide.interfaces import ARRAY, COMMAND_LINE
from benchmarks.wide.jobs import JOBS, InR, is_right

ORACLE, PLAIN = "oracle", "plain"
#: A peer gets so many times our own time, enough to show a lead of 2, within these seconds.
PATIENCE, PEER_SECONDS = 2.5, (2.0, 12.0)
#: The rows, a copy for the oracle, and a contestant's own copies must fit in memory together.
_COPIES = 5

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["benchmarks.wide.warm", "benchmarks.wide.runs"])


class Results(dict):
    """(job, shape, contestant) -> operation -> `Result`. Our contestants are the interfaces."""

    def __init__(self, path):
        self._path = path
        sources = [Path(__file__).with_name(name).read_bytes() for name in ("cases.py", "jobs.py")]
        self._version = hashlib.sha256(b"".join(sources)).hexdigest()
        stored = json.loads(path.read_text()) if path.exists() else {}
        for job, shape, contestant, operations in stored.get(self._version, []):
            self[job, Shape(*shape), contestant] = {k: Result(**v) for k, v in operations.items()}

    def save(self):
        entries = [[*key, {k: asdict(v) for k, v in self[key].items()}] for key in self]
        draft = self._path.with_suffix(".tmp")
        draft.write_text(json.dumps({self._version: entries}))
        draft.replace(self._path)

    def of(self, job, shape, contestant, operation="fit"):
        return self.get((job, shape, contestant), {}).get(operation, Result())

    def error(self, job, shape, contestant):
        return self.of(job, shape, contestant).values.get("error", float("nan"))

    def is_right(self, job, shape, contestant):
        return is_right(self.error(job, shape, contestant), self.error(job, shape, ORACLE))

    def shapes(self, job):
        return sorted({shape for name, shape, _ in self if name == job})


def fits_in_memory(shape):
    return (
        _COPIES * 8 * shape.rows * (shape.features + shape.levels) < psutil.virtual_memory().total
    )


def run(results, name, shape, interfaces, *, in_full, with_peers):
    """Time our estimator through these interfaces, and the others unless their times are kept."""
    job, start = JOBS[name], time.perf_counter()
    case = job.make(shape)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with (folder / "case.pickle").open("wb") as file:
            pickle.dump(case, file, protocol=5)
        if (name, shape, ORACLE) not in results:
            results[name, shape, ORACLE] = {"fit": Result(values={"error": job.oracle_error(case)})}
        for interface in interfaces:
            if interface != COMMAND_LINE or job.command:
                timed = _isolated(trials.ours, name, folder, interface, in_full)
                results[name, shape, interface] = timed
        if (name, shape, PLAIN) not in results:
            results[name, shape, PLAIN] = _isolated(trials.plain, name, folder)
        for peer in job.peers if with_peers else ():
            results[name, shape, peer] = {"fit": _peer(results, name, shape, peer, case, folder)}
    results.save()
    print(f"{name}, {shape}: {time.perf_counter() - start:.0f} s", file=sys.stderr)


def _peer(results, name, shape, peer, case, folder):
    ours = results.of(name, shape, "pandas" if shape.levels else ARRAY).seconds
    limit = float(np.clip(PATIENCE * np.nan_to_num(ours), *PEER_SECONDS))
    kept = results.of(name, shape, peer)
    if kept.values or kept.stopped_at >= limit:
        return kept
    for smaller in results.shapes(name):
        earlier = results.of(name, smaller, peer)
        if smaller.within(shape) and earlier.stopped_at >= limit:
            return earlier
        # A bias that shows on so many rows does not go away on more.
        is_large = smaller[1:] == shape[1:] and 50_000 <= smaller.rows < shape.rows
        if is_large and earlier.values and not results.is_right(name, smaller, peer):
            return Result(failure="wrong on fewer rows")
    job = JOBS[name]
    how = job.peers[peer]
    if not isinstance(how, InR):
        return _isolated(trials.peer, name, folder, peer, limit, time_limit=limit)["fit"]
    arrays = {"X": case.design(), "k": np.array([n_components(shape.features)])}
    arrays |= {} if case.y is None else {"y": case.y}
    result = run_r([how.library], how.call, arrays, how.value, repeats=5, time_limit=limit)
    if result.values:
        result.values = {"error": trials.error_of(job, case, result.values["value"])}
    return result


def _isolated(trial, *arguments, time_limit=trials.TIME_LIMIT_S):
    """Return a trial's results by operation. A failure is kept under "fit" or "next"."""
    receiver, sender = _FORKS.Pipe(duplex=False)
    process = _FORKS.Process(target=_serve, args=(sender, trial, arguments))
    process.start()
    sender.close()
    timed = {}
    with suppress(EOFError):
        while True:
            timed.update([receiver.recv()])
    process.join()
    failure = timed.pop("failure", None)
    if process.exitcode == -signal.SIGALRM:
        failure = Result.overdue(time_limit)
    elif process.exitcode:
        failure = Result(failure=f"exit code {process.exitcode}")
    if failure:
        timed["next" if "fit" in timed else "fit"] = failure
    return timed


def _serve(sender, trial, arguments):
    limit_memory()
    try:
        for timed in trial(*arguments):
            sender.send(timed)
    except Exception as error:
        message = " ".join(f"{type(error).__name__}: {error}".split())
        sender.send(("failure", Result(failure=message[:160])))
