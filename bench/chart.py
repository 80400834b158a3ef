"""The README's chart."""

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from workloads import WORKLOADS

COLOURS = {"JAX": "#1b6ca8", "PyTorch": "#e08e2b", "scikit-learn": "#7a8b99"}


def draw(results, path):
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
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    axes.legend(loc="lower right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})
