"""What one contestant's process does. Each trial yields an operation's name and its `Result`."""

import pickle
import subprocess
import sys
import warnings
from functools import partial

import dask
import numpy as np

import quorumfit as qf
from benchmarks.harness import measure
from benchmarks.wide.cases import Shape, n_components
from benchmarks.wide.interfaces import ARRAY, CLUSTER, COMMAND_LINE, opened
from benchmarks.wide.jobs import JOBS
from quorumfit.report import write_report

#: A fit, or another operation, is repeated for so long, and its best time counts.
FIT_BUDGET_S, BUDGET_S, MOST_REPEATS = 1.0, 0.25, 20
TIME_LIMIT_S = 60


def error_of(job, case, estimate):
    estimate = np.asarray(estimate, dtype=np.float64)
    return float(job.error(case, estimate)) if np.isfinite(estimate).all() else float("inf")


def ours(name, folder, interface, in_full):
    """Fit and apply our estimator; `in_full`, with every other operation too."""
    job, case = JOBS[name], _load(folder)
    with opened(interface, case, folder) as given:
        model = job.ours(case.X.shape[1]).set_params(engine=given.engine)
        if interface == CLUSTER:
            model.fit(given.X, given.y)  # New workers must first load the code.
        if given.convert:
            yield "convert", _timed(given.convert)[0]
        if interface == COMMAND_LINE:
            yield from _commands(job, case, given, folder)
            return
        yield "fit", _fitted(job, case, lambda: job.estimate(model.fit(given.X, given.y)))
        yield "apply", _timed(lambda: _computed(getattr(model, job.apply)(given.X)))[0]
        if in_full and hasattr(model, "flag_outliers"):
            rows = [given.X] if given.y is None else [given.X, given.y]
            yield "flags", _timed(lambda: _computed(model.flag_outliers(*rows)))[0]
            if interface == ARRAY:
                yield "summary", _timed(lambda: str(model.summary()))[0]
                yield "save", _timed(lambda: qf.save(model, folder / "model.qf"))[0]
                yield "load", _timed(lambda: qf.load(folder / "model.qf"))[0]
            if interface in (ARRAY, "Parquet"):
                yield "report", _timed(lambda: write_report(model, folder / "page.html", *rows))[0]


def plain(name, folder):
    job, case = JOBS[name], _load(folder)
    model, X = job.plain(case.X.shape[1]), case.design()
    yield "fit", _fitted(job, case, lambda: job.estimate(model.fit(X, case.y)))
    yield "apply", _timed(lambda: getattr(model, job.apply)(X))[0]


def peer(name, folder, peer_name, time_limit):
    job, case = JOBS[name], _load(folder)
    yield (
        "fit",
        _fitted(job, case, partial(job.peers[peer_name], case.design(), case.y), time_limit),
    )


def _commands(job, case, given, folder):
    def run(*arguments):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)], capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(done.stderr.strip())

    saved, p = folder / "model.qf", case.X.shape[1]
    options = ["--target", given.y] if given.y else []
    options += ["--components", n_components(p)] if job.command == "pca" else []
    yield (
        "start",
        _timed(lambda: run("-c", f"from quorumfit import {type(job.ours(p)).__name__}"))[0],
    )
    fit, _ = _timed(lambda: run("-m", "quorumfit", job.command, given.X, *options, "--save", saved))
    fit.values["error"] = error_of(job, case, job.estimate(qf.load(saved)))
    yield "fit", fit
    output = ["--output", folder / "new.parquet"]
    yield "apply", _timed(lambda: run("-m", "quorumfit", "predict", saved, given.X, *output))[0]


def _load(folder):
    return pickle.loads((folder / "case.pickle").read_bytes())


def _timed(call):
    return measure(call, MOST_REPEATS, BUDGET_S, TIME_LIMIT_S)


def _fitted(job, case, fit, time_limit=TIME_LIMIT_S):
    result, estimate = measure(fit, MOST_REPEATS, FIT_BUDGET_S, time_limit)
    result.values["error"] = error_of(job, case, estimate)
    return result


def _computed(result):
    return result.compute() if dask.is_dask_collection(result) else result


def warm_up():
    """Load the kernels, which is no part of a fit."""
    warnings.simplefilter("ignore")
    for job in JOBS.values():
        case = job.make(Shape(5_000, 4))
        for X in (case.X, np.asfortranarray(case.X), case.X.astype(np.float32)):
            getattr(job.ours(4).fit(X, case.y), job.apply)(X)
