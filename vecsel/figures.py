"""What all pictures share: short, harmless labels, and saving."""

import warnings
from pathlib import Path

from matplotlib.figure import Figure

from vecsel.errors import InputError
from vecsel.escaping import one_line
from vecsel.store.database import storage_errors
from vecsel.store.disk import replacing

_FORMATS = ("png", "svg", "pdf")


def short(text: str, width: int) -> str:
    line = one_line(text[: 4 * width])
    return line if len(line) <= width else line[: width - 1] + "…"


def figure_format(path: Path) -> str:
    if (kind := path.suffix[1:].lower()) not in _FORMATS:
        raise InputError(
            f"got the file {path.name!r}, expected a name ending in .png, .svg or .pdf"
        )
    return kind


def save_figure(figure: Figure, path: Path) -> None:
    kind = figure_format(path)
    # Matplotlib warns of each letter that its font lacks, and draws a box.
    with (
        storage_errors(path),
        replacing(path) as temporary,
        warnings.catch_warnings(action="ignore"),
    ):
        figure.savefig(temporary, format=kind, dpi=100)
