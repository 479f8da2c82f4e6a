"""Labelled texts to train on in a second, and quick settings for doing so."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

REQUESTS = Path(__file__).parent.parent / "indexes" / "requests"
TOPICS = {
    "farm": "cow barn wheat tractor goat hay plough orchard",
    "law": "judge court verdict appeal witness jury statute lawyer",
    "sea": "ship sail harbour anchor wave tide mast reef",
    "sky": "star comet orbit planet moon nebula eclipse meteor",
}
FILLER = "the a of and then with some very old new it was there near one day"
QUICK = {"word_vectors": "cbow", "clusters": 4, "steps": 90, "dimension": 32}


def topic_texts(count, seed=0, topics=("farm", "law", "sea")):
    """Return `count` texts of each topic, a quarter of whose words tell it, and their labels."""
    random, labels = np.random.default_rng(seed), list(topics) * count
    texts = [
        " ".join(
            random.choice((TOPICS[label] if place % 4 == 1 else FILLER).split())
            for place in range(random.integers(12, 40))
        )
        for label in labels
    ]
    return texts, labels


def requests(name):
    table = pq.read_table(REQUESTS / f"{name}.parquet")
    return table["text"].to_pylist(), table["label"].to_pylist()
