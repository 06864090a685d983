"""Runs each contestant in a process of its own, under limits on memory and time."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import psutil

MEMORY_LIMIT_GB = 18
TIME_LIMIT_S = 100
#: A call slower than this is timed once: warming up no longer matters to it.
SLOW_S = 5.0


@dataclass
class Result:
    """The best time of several calls, the memory that a call adds, and what it returned."""

    seconds: float = float("nan")
    extra_mb: float = float("nan")
    peak_mb: float = float("nan")
    values: dict = field(default_factory=dict)
    failure: str = ""
    stopped_at: float = 0.0  # the time limit, if the call ran into it

    @classmethod
    def overdue(cls, time_limit):
        return cls(failure=f"over {time_limit:.3g} s", stopped_at=time_limit)


def measure(call, repeats=5, budget=float("inf"), time_limit=0):
    """Watch one call's memory, then repeat it while `budget` seconds last.

    Return the `Result` and what the first call returned. A first call that passes `time_limit`
    ends the process by SIGALRM, since nothing gentler stops compiled code.
    """
    signal.setitimer(signal.ITIMER_REAL, time_limit)
    try:
        best, returned, extra, peak = _peak_memory(call)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    deadline = time.perf_counter() + budget
    for _ in range(repeats if best < SLOW_S else 0):
        start = time.perf_counter()
        if start + best > deadline:
            break
        call()
        best = min(best, time.perf_counter() - start)
    return Result(best, extra, peak), returned


def run_python(setup, *arguments, repeats=5, time_limit=TIME_LIMIT_S):
    """Time the function that `setup(*arguments)` returns, which gives a dict of numbers or None.

    `setup` is a top-level function of a module in this package, and its arguments are JSON.
    """
    module = sys.modules[setup.__module__].__spec__.name
    request = json.dumps([module, setup.__name__, arguments, repeats])
    return run_command([sys.executable, "-m", "benchmarks.harness", request], time_limit)


def find_rscript():
    return os.environ.get("RSCRIPT") or shutil.which("Rscript")


def run_r(
    libraries,
    call,
    arrays,
    value="0",
    repeats=3,
    time_limit=TIME_LIMIT_S,
    memory_gb=MEMORY_LIMIT_GB,
):
    """Time the R expression `call`, with `arrays` bound by name and its result bound to `fit`.

    The numbers that the expression `value` gives come back as `values["value"]`. The memory is
    that of R's heap. The time limit starts once the arrays are loaded.
    """
    rscript = find_rscript()
    if rscript is None:
        return Result(failure="R not found: set RSCRIPT")
    with tempfile.TemporaryDirectory() as folder:
        lines = [f"suppressMessages(library({name}))" for name in libraries]
        for name, array in arrays.items():
            path = Path(folder, name)
            np.asarray(array, dtype=np.float64).ravel(order="F").tofile(path)
            lines.append(f'{name} <- readBin("{path.as_posix()}", "double", {array.size})')
            if array.ndim == 2:
                lines.append(f"dim({name}) <- c{array.shape}")
        lines += [
            "megabytes <- function(cells) sum(cells[, 'max used'] * c(56, 8)) / 1e6",
            "set.seed(1); best <- Inf; before <- megabytes(gc(reset = TRUE))",
            'cat("loaded\\n"); flush(stdout())',
            f"for (i in 1:{repeats}) {{ start <- Sys.time(); fit <- suppressWarnings({call})",
            '  best <- min(best, as.numeric(Sys.time() - start, units = "secs"))',
            "  if (i == 1) extra <- megabytes(gc()) - before",
            f"  if (best > {min(SLOW_S, time_limit / repeats / 2)}) break }}",
            f'numbers <- paste(sprintf("%.17g", as.numeric({value})), collapse = ",")',
            """form <- '\\n{"seconds": %g, "extra_mb": %g, "values": {"value": [%s]}}\\n'""",
            'cat(sprintf(form, best, extra, gsub("NA|-?Inf", "NaN", numbers)))',
        ]
        script = Path(folder, "peer.R")
        script.write_text("\n".join(lines) + "\n")
        return run_command([rscript, str(script)], time_limit, memory_gb, after_first_line=True)


def print_table(header, rows):
    """Print a Markdown table, ready for the docs."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def limit_memory(gigabytes=MEMORY_LIMIT_GB):
    """Make this process fail before it exhausts the machine."""
    resource.setrlimit(resource.RLIMIT_AS, (gigabytes << 30,) * 2)


def run_command(command, time_limit, memory_gb=MEMORY_LIMIT_GB, after_first_line=False):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    limit = partial(limit_memory, memory_gb)
    with subprocess.Popen(command, bufsize=0, preexec_fn=limit, **pipes) as process:
        if after_first_line:
            process.stdout.readline()
        try:
            output, errors = process.communicate(timeout=time_limit)
        except subprocess.TimeoutExpired:
            process.kill()
            return Result.overdue(time_limit)
    if process.returncode:
        lines = [line for line in errors.decode().splitlines() if "rror" in line]
        return Result(failure=(lines or [f"exit code {process.returncode}"])[-1][:100])
    return Result(**json.loads(output.splitlines()[-1]))


def _resident(processes):
    """Return the resident megabytes, and those of them that are not pages of shared libraries."""
    total = shared = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            total, shared = total + memory.rss, shared + getattr(memory, "shared", 0)
    return total / 1e6, (total - shared) / 1e6


def _peak_memory(call):
    """Return the call's time and value, the megabytes that it adds, and the most resident."""
    process, done = psutil.Process(), threading.Event()
    family = [process, *process.children(recursive=True)]
    samples = [_resident(family)]

    def watch():
        while not done.wait(0.002):
            if len(samples) % 100 == 0:  # Looking for children is slow.
                family[1:] = process.children(recursive=True)
            samples.append(_resident(family))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        start = time.perf_counter()
        values = call()
        seconds = time.perf_counter() - start
    finally:
        done.set()
        watcher.join()
    peak, private = np.max([*samples, _resident(family)], axis=0).tolist()
    return seconds, values, private - samples[0][1], peak


def _serve(module, name, arguments, repeats):
    call = getattr(__import__(module, fromlist=[name]), name)(*arguments)
    result, values = measure(call, repeats)
    result.values = values or {}
    print("\n" + json.dumps(asdict(result), default=lambda array: array.tolist()))


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
