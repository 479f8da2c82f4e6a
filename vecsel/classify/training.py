"""Trains the network and its prototypes, on word vectors that wait in a spool."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_features
from torch import Tensor
from torch.nn import functional

from vecsel.classify.calibration import fit_gains
from vecsel.classify.model import Network
from vecsel.classify.network import Head, balanced_loss
from vecsel.classify.recipes import Recipe
from vecsel.classify.spool import Spool
from vecsel.classify.words import Halves
from vecsel.progress import Progress
from vecsel.records import Floats, Integers

SCALE = 30.0  # cosines times this are the logits of training
_HEAD_RATE = 0.001
_ADJUSTMENT = 0.5  # the "adjusted" loss adds this much of each class's log frequency to its logit
_RUN = 8  # words that are dropped together, so that most keep their neighbours
_WARM_UP = 20
_LEAST_STEPS = 150
_PATIENCE = 3  # checks in a row that gain under _GAIN
_GAIN = 0.005


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features = get_host_cpu_features() if device.type == "cpu" else {}
    return any(features.get(name) for name in ("avx512bf16", "amx-bf16"))


class Trainer:
    def __init__(
        self, network: Network, spool: Spool, labels: Integers, recipe: Recipe, random: Any
    ) -> None:
        self.network, self._spool, self._labels = network, spool, labels
        self._recipe, self._random, self.steps = recipe, random, 0
        device, aggregator = network.mean.device, network.aggregator
        counts = torch.from_numpy(np.bincount(labels)).to(device)
        self._offsets = counts.log() * (_ADJUSTMENT * (recipe.loss == "adjusted"))
        netvlad = network.shape.aggregator == "netvlad"
        parts = network.shape.clusters if netvlad and recipe.shared else 1
        self._head = Head(len(counts), parts, aggregator.width // parts).to(device)
        if aggregator.weigh is not None and _has_bfloat16(device):
            aggregator.weigh.half_precision, self._head.precision = True, torch.bfloat16
        self._rates = recipe.rate if netvlad else _HEAD_RATE, _HEAD_RATE
        self._optimizer = torch.optim.Adam(
            [{"params": network.parameters()}, {"params": self._head.parameters()}], fused=True
        )

    @property
    def prototypes(self) -> Tensor:
        return functional.normalize(self._head.prototypes().detach())

    def _view(self, document: int) -> Halves:
        """Return a random part of a document."""
        crop, dropout = self._recipe.crop, self._recipe.dropout
        spare = max(self._spool.length(document) - crop, 0)
        # Drawn from beyond either end, so that the ends are seen as often as the middle.
        start = int(np.clip(self._random.integers(-crop // 2, spare + crop // 2 + 1), 0, spare))
        words = self._spool.read(document, start, crop)
        run = min(_RUN, len(words) // _RUN + 1)
        kept = np.repeat(self._random.random(len(words) // run + 1) >= dropout, run)[: len(words)]
        return words[kept] if kept.any() else words

    def _batches(self, documents: Integers) -> Iterator[Integers]:
        passes = (self._random.permutation(documents) for _ in itertools.count())
        stream = itertools.chain.from_iterable(passes)
        while True:
            yield np.fromiter(stream, int, self._recipe.batch)

    def step(self, documents: list[Halves], labels: Integers, pace: float) -> None:
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * pace
        logits = SCALE * self._head(self.network.train()(documents)) + self._offsets
        loss = functional.cross_entropy if self._recipe.loss == "plain" else balanced_loss
        self._optimizer.zero_grad()
        loss(logits, torch.from_numpy(labels).to(logits.device)).backward()
        self._optimizer.step()
        self.steps += 1

    def _run(self, batches: Iterator[Integers], paces: Any, bar: Any) -> None:
        for pace, batch in zip(paces, batches, strict=False):
            self.step(list(map(self._view, batch.tolist())), self._labels[batch], float(pace))
            bar.update()

    def _cosines(self, documents: Integers) -> Floats:
        if not len(documents):
            return np.empty((0, len(self._offsets)), np.float32)
        words = map(self._spool.read, documents.tolist())
        cosines: Floats = self.network.eval().encode(words, self.prototypes).cpu().numpy()
        return cosines

    def _until_no_gain(self, fitting: Integers, validation: Integers, most: int) -> Floats:
        batches = self._batches(fitting)
        every = int(np.clip(len(fitting) / self._recipe.batch, 50, 300))
        best, idle = np.inf, 0
        with Progress("training, until validation gains no more", None, "steps") as bar:
            while self.steps < most and (idle < _PATIENCE or self.steps < _LEAST_STEPS):
                numbers = np.arange(self.steps, min(self.steps + every, most))
                self._run(batches, np.minimum((numbers + 1) / _WARM_UP, 1), bar)
                cosines = self._cosines(validation)
                _, loss = fit_gains([cosines], self._labels[validation])
                idle = 0 if loss < best - _GAIN else idle + 1
                best = min(best, loss)
        return cosines

    def train(self, fitting: Integers, validation: Integers) -> Floats:
        """Return the validation part's cosines, from before it was trained on, if it ever was."""
        recipe, documents = self._recipe, np.concatenate([fitting, validation])
        most = recipe.steps or max(2400, 6 * len(documents) // recipe.batch)
        if not recipe.stops_early:
            with Progress("training", most, "steps") as bar:
                self._run(
                    self._batches(fitting), np.where(np.arange(most) < 0.8 * most, 1, 0.1), bar
                )
            return self._cosines(validation)
        cosines = self._until_no_gain(fitting, validation, most - most // 3)
        last = min(self.steps // 2, most - self.steps)
        with Progress("training on all documents", last, "steps") as bar:
            self._run(self._batches(documents), np.linspace(1, 0, last, endpoint=False), bar)
        return cosines
