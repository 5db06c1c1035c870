"""Plots as pictures inside a page."""

import base64
import contextlib
import io
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.figure import Figure

# Text stays text in an SVG, so that the reader's fonts show any script; and a page is repeatable.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "jreg", "font.size": 9.5}


class Picture(NamedTuple):
    source: str
    caption: str
    wide: bool


@contextlib.contextmanager
def drawing() -> Iterator[None]:
    """The pages' own style, whatever the user's is."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        yield


def picture(
    draw: Callable[..., Any], caption: str, size: tuple[float, float] = (4.9, 3.3)
) -> Picture:
    figure, svg = Figure(size, layout="constrained"), io.BytesIO()
    draw(ax=figure.subplots())
    figure.savefig(svg, format="svg", dpi=120, metadata={"Date": None, "Creator": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
    return Picture(source, caption, size[0] > 6)
