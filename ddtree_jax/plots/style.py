"""One look for every figure, set on the figure itself: no global setting changes."""

import io
from pathlib import Path
from typing import Any

from ddtree_jax.errors import InputError
from ddtree_jax.files import write_atomically

# Okabe and Ito's colours, which readers with a colour deficiency can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000")
_MARKERS = "os^Dv<>P"
GREY = "#777777"
FORMATS = (".png", ".svg", ".pdf")


def require_matplotlib() -> Any:
    """Its `Figure` class."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise InputError("plots need matplotlib; pip install 'ddtree-jax[plots]'") from error
    return Figure


def series(index: int) -> dict[str, Any]:
    """The look of a figure's `index`-th line."""
    colour, marker = _COLOURS[index % len(_COLOURS)], _MARKERS[index % len(_MARKERS)]
    return {"color": colour, "marker": marker, "markersize": 4.5, "linewidth": 1.6}


def panels(rows: int, columns: int) -> tuple[Any, Any]:
    """A figure that draws itself in a notebook, and its axes as a matrix."""
    size = (1.6 + 4 * columns, 0.3 + 3.1 * rows)
    figure = require_matplotlib()(figsize=size, layout="constrained")
    figure._repr_png_ = lambda: _render(figure, "png", dpi=90)
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e6e6e6", linewidth=0.8)
        axes.set_axisbelow(True)
    return figure, grid


def legend(figure: Any) -> None:
    """One for all panels, beside them."""
    handles: dict[str, Any] = {}
    for axes in figure.axes:
        lines, labels = axes.get_legend_handles_labels()
        handles |= dict(zip(labels, lines, strict=True))
    figure.legend(handles.values(), handles, loc="outside right upper", frameon=False)


def check_format(path: Path) -> None:
    require_matplotlib()
    if path.suffix not in FORMATS:
        raise InputError(f"a plot cannot be {path.name}; end its name with {', '.join(FORMATS)}")


def save(figure: Any, path: str | Path) -> None:
    check_format(Path(path))
    write_atomically(Path(path), _render(figure, Path(path).suffix[1:], dpi=130))


def _render(figure: Any, kind: str, dpi: int) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=kind, dpi=dpi)
    return content.getvalue()
