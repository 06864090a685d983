"""The share of right fits, with a panel for each method and a bar for each kind of spoiling."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmarks.arena.scoring import ALL, MOST_REGRET

_OURS, _PEER, _TRACK = "#0047AB", "#8A8F98", "#ECEEF1"


def draw(right: pd.DataFrame, n_fits: pd.Series, path: Path) -> None:
    figure = Figure(figsize=(2.2 + 1.8 * right.shape[1], 4.5), layout="constrained")
    figure.get_layout_engine().set(h_pad=0.08, w_pad=0.06)
    panels = figure.subplots(1, right.shape[1], sharey=True, squeeze=False)[0]
    places = np.arange(len(right)) + 0.5 * (right.index == ALL)
    for method, axes in zip(right, panels, strict=True):
        shares = right[method] / n_fits
        axes.barh(places, 1, 0.72, color=_TRACK)
        axes.barh(places, shares, 0.72, color=_OURS if method == "quorumfit" else _PEER)
        for kind, place, share in zip(right.index, places, shares, strict=True):
            weight = "bold" if kind == ALL else "normal"
            axes.text(1.04, place, f"{share:.0%}", va="center", weight=weight)
        axes.set(xlim=(0, 1.5), xticks=[])
        axes.set_title(method, loc="left", weight="bold", fontsize=11)
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
    panels[0].set_yticks(places, [f"{kind} ({count})" for kind, count in n_fits.items()])
    panels[0].invert_yaxis()
    figure.suptitle(f"Share of right fits on {n_fits.iloc[0]} real regression tables", fontsize=13)
    figure.supxlabel(
        f"Right: at most {MOST_REGRET:.0%} more squared error than least squares on the unspoiled "
        "table, and less where that explains little.\nIn brackets, the number of fits. "
        "Only quorumfit takes each row's site or source, in the three kinds that have one.",
        fontsize=8.5,
        color="#444444",
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120, pil_kwargs={"optimize": True})
