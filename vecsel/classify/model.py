"""A trained encoder: word vectors, the network that sums them, and the projection."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_64_hexdigest

from vecsel.classify.baselines import VLAD, Fisher
from vecsel.classify.explanation import WordWeight, WordWeights
from vecsel.classify.network import NetVLAD, pack
from vecsel.classify.saving import State
from vecsel.classify.words import Halves, TableWords, TokenWords, WordVectors, groups, word_spans
from vecsel.records import Floats
from vecsel.text.encoder import unit_rows
from vecsel.text.reference import Profile, Task

_PACK_WORDS = 8192  # a longer document is summed in pieces, which bounds the network's memory
_PACK_DOCUMENTS = 64


class Shape(NamedTuple):
    aggregator: str
    clusters: int
    width: int  # of a word vector
    term_weights: str
    unit_clusters: bool


def _pieces(vectors: Halves) -> list[Halves]:
    return np.split(vectors, range(_PACK_WORDS, len(vectors), _PACK_WORDS))


def _packs(documents: Iterable[Halves]) -> Iterator[list[Halves]]:
    """Group whole documents, so that only a document that is alone exceeds a pack."""
    group: list[Halves] = []
    for vectors in documents:
        if group and (
            len(group) == _PACK_DOCUMENTS or sum(map(len, [*group, vectors])) > _PACK_WORDS
        ):
            yield group
            group = []
        group.append(vectors)
    if group:
        yield group


class Network(nn.Module):
    """An aggregator, and the fixed map that centres and scales the word vectors before it."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, (aggregator, clusters, width, term_weights, unit_clusters) = shape, shape
        self.mean, self.gain = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(1))
        self.aggregator: Any = (
            NetVLAD(clusters, width, term_weights, unit_clusters)
            if aggregator == "netvlad"
            else {"vlad": VLAD, "fisher": Fisher}[aggregator](clusters, width)
        )

    def standardize(self, vectors: Halves) -> Halves:
        centred = torch.from_numpy(vectors).to(self.mean.device) - self.mean
        standard: Halves = (centred * self.gain).half().cpu().numpy()
        return standard

    def forward(self, documents: Sequence[Halves]) -> Tensor:
        """Return a unit vector for each document of standardized words; 0 if it has none."""
        device, sums = self.mean.device, self.aggregator.sums
        if len(documents) > 1:
            weigh = self.aggregator.weigh
            dtype = torch.bfloat16 if weigh is not None and weigh.halved else torch.float32
            return self.aggregator.finish(sums(pack(documents, device, dtype)))
        return self.aggregator.finish(
            sum(sums(pack([piece], device)) for piece in _pieces(documents[0]))
        )

    @torch.no_grad()
    def encode(self, documents: Iterable[Halves], onto: Tensor | None = None) -> Tensor:
        """Do that for any number of documents; or return the products with `onto`'s rows."""
        vectors = map(self, _packs(documents))
        return torch.cat([some if onto is None else some @ onto.T for some in vectors])


class DocumentModel:
    """Nothing in it changes, so threads may share it."""

    def __init__(self, words: WordVectors, network: Network, projection: Halves) -> None:
        self.words, self.network, self.dimension = words, network.eval(), len(projection)
        self.identity = xxh3_64_hexdigest(projection.tobytes())
        self.projection = torch.from_numpy(projection).to(network.mean.device, torch.float32)

    def documents(self, texts: Sequence[str]) -> Iterator[Halves]:
        for group in groups(texts):
            yield from (self.network.standardize(words.vectors) for words in self.words.read(group))

    def project(self, texts: Sequence[str]) -> Floats:
        """Return vectors whose products with the prototypes are the cosines of the whole ones."""
        if not texts:
            return np.empty((0, self.dimension), np.float32)
        vectors: Floats = self.network.encode(self.documents(texts), self.projection).cpu().numpy()
        return vectors

    @torch.no_grad()
    def explain(self, text: str) -> WordWeights:
        ((known, vectors),), weigh = self.words.read([text]), self.network.aggregator.weigh
        weights = [1.0] * len(known)
        if weigh is not None:
            packs = (
                pack([piece], self.projection.device)
                for piece in _pieces(self.network.standardize(vectors))
            )
            weights = torch.cat([weigh(one)[one.real, 0] for one in packs]).tolist()
        weight_at = dict(zip(known[:, 0].tolist(), weights, strict=True))
        words = [
            WordWeight(text[start:end], weight_at.get(start, 0.0), start, end)
            for start, end in word_spans(text).tolist()
        ]
        return WordWeights(text, words)

    # An index uses these two as it does those of a sentence-transformers model.

    @functools.cached_property
    def profile(self) -> Profile:
        # No one text has a vector in every vocabulary, so the identity seeds the fingerprint.
        fingerprint = np.random.RandomState(int(self.identity[:8], 16)).normal(size=self.dimension)
        return Profile(None, True, "", "", fingerprint.tolist())

    def embed(self, texts: list[str], prompt: str = "", task: Task = "passage") -> Floats:
        return unit_rows(self.project(texts))

    def state(self) -> State:
        arrays = {
            f"network.{name}": value.cpu().numpy()
            for name, value in self.network.state_dict().items()
        }
        arrays["projection"] = self.projection.half().cpu().numpy()
        values: dict[str, Any] = {
            "shape": self.network.shape._asdict(),
            "word_vectors": self.words.name,
        }
        if isinstance(self.words, TokenWords):
            return values | {"fingerprint": self.words.fingerprint}, arrays
        return values | {"words": self.words.words}, arrays | {"word_vectors": self.words.vectors}

    @classmethod
    def restore(cls, state: State, device: str) -> Self:
        values, arrays = state
        with torch.random.fork_rng([]):  # new layers draw weights, which the caller must not notice
            network = Network(Shape(**values["shape"]))
        network.load_state_dict(
            {name: torch.from_numpy(arrays[f"network.{name}"]) for name in network.state_dict()}
        )
        words = (
            TableWords(values["word_vectors"], values["words"], arrays["word_vectors"])
            if "words" in values
            else TokenWords(values["word_vectors"], device, values["fingerprint"])
        )
        return cls(words, network.to(device), arrays["projection"])
