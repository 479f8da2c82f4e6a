"""The picture of an explanation."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from vecsel.errors import InputError
from vecsel.figures import figure_format, save_figure, short
from vecsel.records import Floats, Integers

if TYPE_CHECKING:
    from vecsel.answers.explain import View

_TITLES = {"none": "No weights", "local": "Local weights", "global": "Global weights"}
_LABELLED = 5


def _project(points: Floats) -> tuple[Floats, float]:
    """Return the first two principal components, and the share of the variance that they hold."""
    left, sizes, _ = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)
    flat = np.pad((left * sizes)[:, :2], ((0, 0), (0, max(2 - len(sizes), 0))))
    return flat, float(np.square(sizes[:2]).sum() / (np.square(sizes).sum() or 1))


def draw(
    query: str | None,
    views: "dict[str, View]",
    points: dict[str, tuple[Floats, Integers]],
    path: Path,
) -> None:
    figure_format(path)
    if not points:
        raise InputError("there is nothing to draw: no passage is in scope")
    figure = Figure(figsize=(14, 6.5), layout="constrained")
    figure.suptitle(short(query or "Query by vector", 140), parse_math=False, fontsize="x-large")
    panels = figure.subplots(1, len(views), sharex=True, sharey=True)
    first: Floats | None = None
    letters: dict[int, str] = {}  # a passage keeps its letter in every panel
    for axes, (name, view) in zip(panels, views.items(), strict=True):
        flat, share = _project(points[name][0])
        first = flat if first is None else first
        # Components have no fixed direction: turn each panel to lie as the first does.
        left, _, right = np.linalg.svd(flat.T @ first)
        flat, best = flat @ left @ right, points[name][1][:_LABELLED].tolist()
        axes.scatter(*flat[1:].T, s=16, color="silver", label="passages")
        axes.scatter(*flat[best[1:]].T, s=45, color="tab:blue", label="next best")
        axes.scatter(*flat[best[0]], s=90, color="tab:green", marker="D", label="best")
        axes.scatter(*flat[0], s=220, color="tab:red", marker="*", label="query")
        lines = []
        for place, hit in zip(best, view.hits, strict=False):
            letter = letters.setdefault(place, chr(ord("A") + len(letters)))
            axes.annotate(letter, flat[place], xytext=(6, 5), textcoords="offset points")
            label = short(hit.text or f"{hit.document_id}, passage {hit.passage}", 56)
            lines.append(f"{letter}  {hit.score:.3f}  {label}")
        axes.set_title(f"{_TITLES[name]}\ncrowding {view.crowding:.1f}; PCA keeps {share:.0%}")
        axes.set_xlabel(
            "\n".join(lines), loc="left", multialignment="left", fontsize="small", parse_math=False
        )
        axes.set(xticks=[], yticks=[])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    save_figure(figure, path)
