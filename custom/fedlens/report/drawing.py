"""Matplotlib figures as inline SVG, in which text stays text for the browser's own fonts to draw."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.figure import Figure

BLUE = "#1f6fb2"
RED = "#c8374f"
GREY = "#8794a1"
AMBER = "#c77700"
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fedlens",
    "text.parse_math": False,
    "axes.formatter.use_mathtext": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "xtick.color": "#3c4956",
    "ytick.color": "#3c4956",
    "legend.frameon": False,
    "axes.prop_cycle": matplotlib.cycler(color=[BLUE, RED, AMBER, "#2a8a62", "#7a55b0", GREY]),  # type: ignore[attr-defined]
}


@dataclass
class Canvas:
    axes: Any
    svg: str = ""  # set when the `drawing` block ends


@contextmanager
def drawing(width: float = 3.9, height: float = 3.2, **grid: Any) -> Iterator[Canvas]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Glyph .* missing|Matplotlib currently does not support)")
        figure = Figure((width, height), layout="constrained")
        canvas = Canvas(figure.subplots(**grid))
        yield canvas
        text = io.StringIO()
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(text, format="svg", transparent=True, metadata=no_metadata)
    canvas.svg = text.getvalue()[text.getvalue().index("<svg") :]


def short(label: str, length: int = 38) -> str:
    """Shortened in the middle, since long names often differ only at their ends."""
    return label if len(label) <= length else f"{label[: length // 2 - 1]}…{label[-(length // 2) :]}"
