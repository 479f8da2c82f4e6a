"""How well predictions match their labels, class by class."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from vecsel.checks import check_path
from vecsel.records import Doubles, Label

_NUMBERED = 30  # with more classes, a cell is too small for its number


@dataclass(frozen=True, eq=False)
class Report:
    """`affinity[i, j]` is the share of the documents of `labels[i]` that were given `labels[j]`.

    `recall` and `documents` cover the labels that were the right one for some document.
    """

    accuracy: float
    mean_recall: float
    recall: dict[Label, float]
    documents: dict[Label, int]
    labels: list[Label]
    affinity: Doubles

    @classmethod
    def of(cls, right: Sequence[Label], predicted: Sequence[Label]) -> Self:
        labels = sorted({*right, *predicted}, key=lambda label: (isinstance(label, str), label))
        place = {label: number for number, label in enumerate(labels)}
        counts = np.zeros((len(labels), len(labels)), int)
        np.add.at(
            counts, tuple(np.array([place[one] for one in side]) for side in (right, predicted)), 1
        )
        totals = counts.sum(axis=1)
        affinity = counts / totals.clip(min=1)[:, None]
        present = np.flatnonzero(totals).tolist()
        return cls(
            accuracy=float(counts.trace() / len(right)),
            mean_recall=float(affinity.diagonal()[present].mean()),
            recall={labels[row]: float(affinity[row, row]) for row in present},
            documents={labels[row]: int(totals[row]) for row in present},
            labels=labels,
            affinity=affinity,
        )

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the affinity matrix, as .png, .svg or .pdf."""
        from matplotlib.figure import Figure  # slow to import

        from vecsel.figures import save_figure, short

        count = len(self.labels)
        side = min(4 + 0.35 * count, 24)
        figure = Figure(figsize=(side + 1.5, side), layout="constrained")
        axes = figure.subplots()
        image = axes.imshow(self.affinity, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        figure.colorbar(image, shrink=0.6, label="share of the row's documents")
        names = [short(str(label), 24) for label in self.labels]
        rows = [
            f"{name} ({self.documents.get(label, 0)})"
            for name, label in zip(names, self.labels, strict=True)
        ]
        axes.set_xticks(range(count), names, rotation=90, parse_math=False)
        axes.set_yticks(range(count), rows, parse_math=False)
        title = f"Accuracy {self.accuracy:.3f}, mean recall {self.mean_recall:.3f}"
        axes.set(xlabel="predicted", ylabel="right class (documents)", title=title)
        for row, column in np.argwhere((self.affinity >= 0.005) & (count <= _NUMBERED)):
            share = self.affinity[row, column]
            colour = "white" if share > 0.6 else "black"
            axes.text(column, row, f"{share:.2f}", ha="center", va="center", color=colour, size=8)
        save_figure(figure, check_path(path))
