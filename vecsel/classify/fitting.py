"""From labelled texts to an encoder: read the words, start the network, train it, project it."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vecsel.classify.model import DocumentModel, Network, Shape
from vecsel.classify.recipes import Recipe
from vecsel.classify.spool import Spool
from vecsel.classify.training import Trainer
from vecsel.classify.words import WordVectors, groups
from vecsel.devices import import_faiss
from vecsel.errors import InputError
from vecsel.progress import Progress, run_with_clock
from vecsel.records import Floats, Integers
from vecsel.store.database import storage_errors

_WIDTH = 12_288  # clusters times the width of a word vector, unless the clusters are given
_SAMPLE_WORDS = 30_000
_REST_WEIGHT = 0.6  # at 1, the directions that fit the sample alone blur a text's neighbours
_MOST_VALIDATION = 2000
_SAMPLE_DOCUMENTS, _SAMPLE_NUMBERS = 2000, 1 << 26  # the projection is fitted on no more


class Fit(NamedTuple):
    model: DocumentModel
    prototypes: Floats  # (classes, dimension)
    validation: Integers  # the documents that were held out
    cosines: Floats  # (validation, classes), from while they were
    sample: Floats  # the projected vectors of some documents of every class
    steps: int
    unread: int  # documents with no word that has a vector


def by_class(documents: Integers, labels: Integers, random: Any) -> tuple[Integers, Integers]:
    """Return documents sorted by class, at random within one, and each one's rank in its class."""
    shuffled = random.permutation(documents)
    ordered = shuffled[np.argsort(labels[shuffled], kind="stable")]
    return ordered, np.arange(len(ordered)) - labels[ordered].searchsorted(labels[ordered])


def _split(documents: Integers, labels: Integers, random: Any) -> tuple[Integers, Integers]:
    """Hold out the same share of every class, but never all of one."""
    ordered, ranks = by_class(documents, labels, random)
    every = 4 if len(documents) < 200 else max(7, -(-len(documents) // _MOST_VALIDATION))
    held = np.arange(len(ordered)) % every == 1
    held &= (ranks > 0) | (np.roll(ranks, -1) > 0)
    return ordered[~held], ordered[held]


def _read(words: WordVectors, texts: list[str], spool: Spool) -> Integers:
    """Fill the spool, and return the documents that have a word in it."""
    with Progress("reading words", len(texts), "documents") as bar:
        for group in groups(texts):
            for _, vectors in words.read(group):
                spool.append(vectors)
            bar.update(len(group))
    return np.flatnonzero(list(map(spool.length, range(len(texts)))))


def _sample_words(spool: Spool, documents: Integers, random: Any) -> Any:
    picks = random.choice(documents, _SAMPLE_WORDS).tolist()
    return np.concatenate(
        [spool.read(pick, random.integers(spool.length(pick)), 1) for pick in picks]
    )


def _start(shape: Shape, sample: Any, seed: int) -> Network:
    network, words = Network(shape), torch.from_numpy(sample).float()
    network.mean.copy_(words.mean(0))
    # The floor keeps words that are all alike from being blown out of range.
    network.gain.copy_(1 / (words - network.mean).std().clamp(min=1e-3))
    standard = network.standardize(sample).astype(np.float32)
    means = import_faiss().Kmeans(
        shape.width, shape.clusters, niter=10, seed=seed, min_points_per_centroid=1
    )
    means.train(standard)
    network.aggregator.start(torch.from_numpy(means.centroids), torch.from_numpy(standard))
    return network


def _projection(prototypes: Tensor, sample: Tensor, dimension: int) -> Tensor:
    """Return orthogonal rows that span the prototypes, then the sample's main directions.

    Products with the prototypes therefore lose nothing.
    """
    width = prototypes.shape[1]
    dimension = min(max(dimension, len(prototypes)), width)
    rest = sample - sample @ (span := torch.linalg.qr(prototypes.T).Q) @ span.T
    _, mixtures = torch.linalg.eigh(rest @ rest.T)
    main = rest.T @ mixtures.flip(1)[:, : dimension - span.shape[1]]
    # Noise stands in for the directions that a small sample lacks.
    columns = torch.randn(width, dimension) * 1e-6
    columns[:, : span.shape[1] + main.shape[1]] += torch.cat([span, main], 1)
    rows = torch.linalg.qr(columns).Q.T.contiguous()
    rows[span.shape[1] :] *= _REST_WEIGHT
    return rows


def fit_model(
    texts: list[str],
    labels: Integers,
    words: WordVectors,
    *,
    recipe: Recipe,
    aggregator: str,
    term_weights: str,
    dimension: int,
    seed: int,
    device: str,
) -> Fit:
    """`labels` are numbered from 0, with no gap."""
    random = np.random.default_rng(seed)
    clusters = recipe.clusters or min(max(_WIDTH // words.width, 8), 128)
    shape = Shape(aggregator, clusters, words.width, term_weights, recipe.unit_clusters)
    with (
        storage_errors(Path(tempfile.gettempdir())),
        tempfile.TemporaryFile() as file,
        torch.random.fork_rng([]),
    ):
        torch.default_generator.manual_seed(seed)
        documents = _read(words, texts, spool := Spool(file, words.width))
        if len(set(labels[documents])) < 2:
            raise InputError(
                f"the word vectors {words.name!r} have words of fewer than 2 of the classes; "
                'use others, or word_vectors="auto"'
            )
        fitting, validation = _split(documents, labels, random)
        sample = _sample_words(spool, fitting, random)
        network = run_with_clock("clustering", lambda: _start(shape, sample, seed)).to(device)
        spool.rewrite(network.standardize)
        trainer = Trainer(network, spool, labels, recipe, random)
        cosines = trainer.train(fitting, validation)

        ordered, ranks = by_class(documents, labels, random)
        most = min(_SAMPLE_DOCUMENTS, _SAMPLE_NUMBERS // network.aggregator.width)
        picks = ordered[np.argsort(ranks, kind="stable")[:most]]
        vectors = network.eval().encode(map(spool.read, picks.tolist())).cpu()
        prototypes = trainer.prototypes.cpu()
        projection = run_with_clock(
            "projecting", lambda: _projection(prototypes, vectors, dimension)
        ).half()
    onto = projection.float().T
    return Fit(
        DocumentModel(words, network, projection.numpy()),
        (prototypes @ onto).numpy(),
        validation,
        cosines,
        (vectors @ onto).numpy(),
        trainer.steps,
        len(texts) - len(documents),
    )
