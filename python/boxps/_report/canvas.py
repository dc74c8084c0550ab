"""The style that all charts share, and their rendering to SVG."""

import io
import warnings
from collections.abc import Callable

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, GREY, INK = "#2563b8", "#d9730d", "#1a8a6b", "#8a94a3", "#2b3440"
RED = "#c62f2f"

_STYLE = {
    # Text stays text, so the browser's fonts draw any script, and a `$` is a dollar.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#c5ccd6",
    "axes.labelcolor": "#5b6675",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e7ebf0",
    "xtick.color": "#c5ccd6",
    "xtick.labelcolor": "#5b6675",
    "ytick.labelcolor": "#5b6675",
    "ytick.major.size": 0,
    "ytick.minor.size": 0,
    "text.color": INK,
    "lines.linewidth": 1.6,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "legend.fontsize": 9.5,
    "legend.handlelength": 1.4,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.2,
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def svg(title: str, draw: Callable[[Axes], object]) -> str:
    """An `<svg>` element. Series that have a label get a legend."""
    # The user's own matplotlibrc must not apply: it may ask for LaTeX.
    style = matplotlib.style.context(["default", _STYLE, {"svg.hashsalt": title}])
    with style, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=(5.2, 3.2))
        # Fixed margins line the charts up, and take half the time of a computed layout.
        axes = figure.add_axes((0.135, 0.145, 0.83, 0.735))
        draw(axes)
        if axes.get_legend_handles_labels()[1]:
            axes.legend(loc="lower left", bbox_to_anchor=(-0.02, 1.0), ncols=5)
        text = io.StringIO()
        figure.savefig(text, format="svg", transparent=True, metadata=_NO_METADATA)
    return text.getvalue()[text.getvalue().index("<svg") :]


def show_message(axes: Axes, text: str) -> None:
    """Shows a message in place of a chart that has no data."""
    axes.set_axis_off()
    axes.text(0.45, 0.5, text, transform=axes.transAxes, ha="center", color=GREY)
