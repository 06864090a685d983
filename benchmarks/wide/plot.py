"""The time of a fit against the number of rows, for each job."""

from matplotlib.ticker import EngFormatter

from benchmarks.paper.drawing import panels, plain_ticks, save
from benchmarks.wide.interfaces import ARRAY
from benchmarks.wide.jobs import JOBS
from benchmarks.wide.runs import PLAIN
from benchmarks.wide.tables import best_peer

N_FEATURES = 20
OURS = {"label": "quorumfit", "color": "#0047AB", "marker": "o", "linewidth": 2.4, "zorder": 3}
NOT_ROBUST = {"label": "scikit-learn, not robust", "color": "#777777", "linestyle": "--"}
PEER = {"label": "fastest right peer", "color": "#D55E00", "marker": "s"}
STOPPED = {"label": "a peer, stopped unfinished", "color": "#D55E00", "marker": "^", "mfc": "none"}
WRONG = {"label": "our answer is wrong", "markersize": 12, "zorder": 4}


def draw(results, path):
    jobs = [job for job in JOBS if JOBS[job].peers and results.shapes(job)]
    if not jobs:
        return
    figure, grid = panels(1, len(jobs), sharey=True)
    for axes, job in zip(grid.flat, jobs, strict=True):
        shapes = [shape for shape in results.shapes(job) if shape[1:] == (N_FEATURES, 0)]
        rows = [shape.rows for shape in shapes]
        for contestant, style in ((ARRAY, OURS), (PLAIN, NOT_ROBUST)):
            axes.plot(rows, [results.of(job, s, contestant).seconds for s in shapes], **style)
        if wrong := [shape for shape in shapes if not results.is_right(job, shape, ARRAY)]:
            seconds = [results.of(job, shape, ARRAY).seconds for shape in wrong]
            axes.plot([shape.rows for shape in wrong], seconds, "kx", **WRONG)
        peers = [best_peer(results, job, shape) for shape in shapes]
        for stopped, style in ((False, PEER), (True, STOPPED)):
            seconds = [time if bound == stopped else float("nan") for _, time, bound in peers]
            axes.plot(rows, seconds, linestyle="" if stopped else "-", **style)
        axes.set(xscale="log", yscale="log", xlabel=f"rows, of {N_FEATURES} features")
        axes.set_title(job.upper() if job == "pca" else job.capitalize())
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        plain_ticks(axes.yaxis)
    grid[0, 0].set_ylabel("seconds to fit")
    save(figure, path)
