"""The charts in the docs."""

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from standings import BASE
from workloads import WORKLOADS

COLOURS = {"JAX": "#1b6ca8", "PyTorch": "#e08e2b", "scikit-learn": "#7a8b99"}


def draw_epochs(results, path):
    figure = Figure((8, 4.2), layout="constrained")
    axes, rows = figure.subplots(), np.arange(len(results))
    for offset, (peer, colour) in enumerate(COLOURS.items(), -1):
        ratios = [result.rivals[peer] / result.seconds for result in results]
        bars = axes.barh(rows + 0.27 * offset, np.subtract(ratios, 1), 0.27, left=1, color=colour, label=peer)
        axes.bar_label(bars, [f"{ratio:.{int(ratio < 10)}f}×" for ratio in ratios], padding=3, fontsize=8)
    shapes = (WORKLOADS[result.name.removeprefix("epoch[").removesuffix("]")] for result in results)
    axes.set_yticks(rows, [f"{'-'.join(map(str, shape.sizes))}, batch {shape.batch}" for shape in shapes])
    axes.set(xscale="log", xlim=(1, None), title="Times as long as fastnn takes for an epoch")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.invert_yaxis()
    axes.legend(loc="lower right", frameon=False)
    _save(figure, path)


def draw_tables(standings, path):
    figure = Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    for name in standings.rows[0][3]:
        ours = name in ("fast", "thorough")
        points = [standings.mean(name, BASE, group)[::-1] for group in ("main", "unseen")]
        colour = "#c0392b" if ours else "#1b6ca8"
        axes.plot(*np.transpose(points), color=colour, linewidth=0.6)
        for point, fill in zip(points, (colour, "white"), strict=True):
            axes.plot(*point, "o", color=colour, markerfacecolor=fill, markersize=8)
        label, rise = f'fastnn, "{name}"' if ours else name, 9 if name in ("thorough", BASE) else -16
        axes.annotate(label, points[0], (0, rise), textcoords="offset points", color=colour, ha="center")
    for label, fill in (("24 tables used in tuning", "gray"), ("16 that were not", "white")):
        axes.plot([], [], "o", color="gray", markerfacecolor=fill, label=label)
    axes.set(xscale="log", xlabel="time to fit and predict", ylabel="log loss or RMSE", xlim=(0.15, 70))
    axes.set_title(f"Raw tables at default settings, over {BASE} (lower is better)", fontsize=11)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.legend(loc="upper right", frameon=False)
    _save(figure, path)


def _save(figure, path):
    figure.axes[0].spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})
