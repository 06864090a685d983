"""Runs each contestant in a process of its own, under limits on memory and time."""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

MEMORY_LIMIT_GB = 18
TIME_LIMIT_S = 300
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


def run_python(setup, *arguments, repeats=5, time_limit=TIME_LIMIT_S):
    """Time the function that `setup(*arguments)` returns, which gives a dict of numbers or None.

    `setup` is a top-level function of a module in this package, and its arguments are JSON.
    """
    module = sys.modules[setup.__module__].__spec__.name
    request = json.dumps([module, setup.__name__, arguments, repeats])
    return _run([sys.executable, "-m", "benchmarks.harness", request], time_limit)


def run_r(libraries, call, arrays, value="0", repeats=3, time_limit=TIME_LIMIT_S):
    """Time the R expression `call`, with `arrays` bound by name and its result bound to `fit`.

    The numbers that the expression `value` gives come back as `values["value"]`.
    """
    rscript = os.environ.get("RSCRIPT") or shutil.which("Rscript")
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
            "set.seed(1); best <- Inf",
            f"for (i in 1:{repeats}) {{ start <- Sys.time(); fit <- suppressWarnings({call})",
            '  best <- min(best, as.numeric(Sys.time() - start, units = "secs"))',
            f"  if (best > {SLOW_S}) break }}",
            f'numbers <- paste(sprintf("%.17g", as.numeric({value})), collapse = ",")',
            """cat(sprintf('\\n{"seconds": %g, "values": {"value": [%s]}}\\n', best, numbers))""",
        ]
        script = Path(folder, "peer.R")
        script.write_text("\n".join(lines) + "\n")
        return _run([rscript, str(script)], time_limit)


def print_table(header, rows):
    """Print a Markdown table, ready for the docs."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def _run(command, time_limit):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_GB << 30,) * 2)

    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=time_limit, preexec_fn=limit_memory
        )
    except subprocess.TimeoutExpired:
        return Result(failure=f"over {time_limit} s")
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if "rror" in line]
        return Result(failure=(lines or [f"exit code {done.returncode}"])[-1][:100])
    return Result(**json.loads(done.stdout.splitlines()[-1].replace("NA", "NaN")))


def _peak_memory(call):
    """Return the resident megabytes before the call and at their highest during it."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch():
        while not done.wait(0.002):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        start = time.perf_counter()
        values = call()
        seconds = time.perf_counter() - start
    finally:
        done.set()
        watcher.join()
    return seconds, values, samples[0] / 1e6, max(samples) / 1e6


def _measure(module, name, arguments, repeats):
    call = getattr(__import__(module, fromlist=[name]), name)(*arguments)
    best, values, before, peak = _peak_memory(call)
    for _ in range(repeats if best < SLOW_S else 0):
        start = time.perf_counter()
        call()
        best = min(best, time.perf_counter() - start)
    report = {"seconds": best, "extra_mb": peak - before, "peak_mb": peak, "values": values or {}}
    print("\n" + json.dumps(report, default=lambda array: array.tolist()))


if __name__ == "__main__":
    _measure(*json.loads(sys.argv[1]))
