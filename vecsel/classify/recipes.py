"""The named settings of training. The command line lists them without importing torch."""

from dataclasses import dataclass

AGGREGATORS = ("netvlad", "vlad", "fisher")
TERM_WEIGHTS = ("term", "vector", "none")
LOSSES = ("adjusted", "balanced", "plain")
REJECTED_RATE = 0.05


@dataclass(frozen=True)
class Recipe:
    clusters: int | None  # None fits them to the width of the word vectors
    steps: int | None  # None fits the most steps to the number of documents
    stops_early: bool
    rate: float  # Adam's, for all but the prototypes and a baseline's first layer
    loss: str
    shared: bool  # whether a prototype has a part that all clusters share
    unit_clusters: bool  # whether each cluster's sum is normalised before the whole
    crop: int  # the most words of a document that one step sees
    dropout: float  # the share of them that it leaves out, in runs
    batch: int = 32


RECIPES = {
    "laptop": Recipe(
        clusters=None,
        steps=None,
        stops_early=True,
        rate=0.003,
        loss="adjusted",
        shared=True,
        unit_clusters=True,
        crop=256,
        dropout=0.4,
    ),
    "paper": Recipe(
        clusters=256,
        steps=10_000,
        stops_early=False,
        rate=0.001,
        loss="balanced",
        shared=False,
        unit_clusters=False,
        crop=2048,
        dropout=0.0,
    ),
}
