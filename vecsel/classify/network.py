"""The paper's network: term weights (Table 2), NetVLAD (Eq. 1 and 2) and the loss (Eq. 3 and 4)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

_GAP = 2  # rows of zeros between documents, which is as far as the widest kernel reaches
_MOST_PADDING = 4
_ROUND = 256  # packs come in few sizes, since the convolutions compile a kernel for each


class Pack(NamedTuple):
    """Documents laid end to end, so that no work goes to padding them to one length."""

    words: Tensor  # (rows, D)
    sizes: list[int]  # of a document, the gap after it, the next document, and so on
    real: Tensor  # the rows that are words

    def documents(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Cut anything that has a row for each of the pack's into its documents."""
        return tuple(rows.split(self.sizes)[::2])

    def grid(self) -> Tensor:
        """Return each document's rows, (documents, a round length), filled up with a gap's."""
        sizes = np.array(self.sizes)
        places = np.arange(-(-sizes[::2].max() // 16) * 16)
        starts = (sizes.cumsum() - sizes)[::2, None]
        rows = np.where(places < sizes[::2, None], starts + places, len(self.words) - 1)
        return torch.from_numpy(rows).to(self.words.device)


def pack(documents: Sequence[Any], device: Any = "cpu", dtype: Any = torch.float32) -> Pack:
    """Pack arrays of shape (words, D)."""
    sizes = [size for words in documents for size in (len(words), _GAP)]
    sizes[-1] += -sum(sizes) % _ROUND
    zeros = np.zeros((sizes[-1], documents[0].shape[1]), documents[0].dtype)
    pieces = [piece for words in documents for piece in (words, zeros[:_GAP])]
    rows = torch.from_numpy(np.concatenate([*pieces[:-1], zeros]))
    real = np.flatnonzero(np.repeat([True, False] * len(documents), sizes))
    return Pack(rows.to(device, dtype), sizes, torch.from_numpy(real).to(device))


class _Lengths(torch.autograd.Function):
    """The norm of the last axis, whose gradient takes one pass where torch's own takes three."""

    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        lengths: Tensor = rows.norm(dim=-1, keepdim=True)
        context.save_for_backward(rows, lengths)
        return lengths

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        rows, lengths = context.saved_tensors
        return rows * (gradient / lengths).where(lengths > 0, 0)


class _GridSums(torch.autograd.Function):
    """Each document's sums of `share * word` and of `share`. The words get no gradient.

    Torch's own gradient for the shares is transposed, which makes all later steps slow.
    """

    @staticmethod
    def forward(context: Any, shares: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
        context.save_for_backward(words)
        return shares.mT @ words, shares.sum(1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        (words,), (of_sums, of_totals) = context.saved_tensors, gradients
        return (words @ of_sums.mT).add_(of_totals[:, None]), None


class TermWeights(nn.Module):
    """Each word's weight, from 0 to 1, from the word and the two on either side."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            nn.Conv2d(width, channels, (1, size), padding=(0, size // 2))
            for size, channels in ((1, 128), (3, 64), (5, 32))
        ).to(memory_format=torch.channels_last)
        self.layer_norm, self.output = nn.LayerNorm(224), nn.Linear(224, 1)
        self.batch_norm = nn.BatchNorm1d(1)
        self.half_precision = False

    @property
    def halved(self) -> bool:
        return self.training and self.half_precision

    def forward(self, pack: Pack) -> Tensor:
        """Return (rows, 1), with 0 in the gaps."""
        with torch.autocast(pack.words.device.type, torch.bfloat16, enabled=self.halved):
            # As an image one pixel high, the rows are convolved where they lie.
            image = pack.words[None, None].permute(0, 3, 1, 2)
            parts = [layer(image).permute(0, 2, 3, 1).flatten(0, 2) for layer in self.convolutions]
            scores = self.output(self.layer_norm(torch.cat(parts, 1)).relu_()).float()
        # As one long row, which is normalised several times faster than a column.
        normal = self.batch_norm(scores.index_select(0, pack.real).view(1, 1, -1))
        weights = (2 * normal).sigmoid().view(-1, 1)  # (tanh + 1) / 2
        return torch.zeros_like(scores).index_copy_(0, pack.real, weights)


def residual_sums(pack: Pack, shares: Tensor, masses: Tensor, centres: Tensor) -> Tensor:
    """Return (documents, K, D): the sum over words of `share * word - mass * centre`.

    The words, shares and masses are a pack's rows, with no mass in the gaps. Or else they are its
    grid, and the masses are the shares.
    """
    if shares.ndim == 3:
        sums, totals = (part.float() for part in _GridSums.apply(shares, pack.words))
    else:
        pairs = zip(pack.documents(shares), pack.documents(pack.words), strict=True)
        sums = torch.stack([share.T @ words for share, words in pairs])
        totals = torch.stack([mass.sum(0) for mass in pack.documents(masses)])
    return torch.addcmul(sums, totals[:, :, None], centres, value=-1)


class NetVLAD(nn.Module):
    """`term_weights` says what a word's weight multiplies: its whole "term", or its "vector"."""

    def __init__(self, clusters: int, width: int, term_weights: str, unit_clusters: bool) -> None:
        super().__init__()
        self.width = clusters * width
        self.centres = nn.Parameter(torch.zeros(clusters, width))
        self.assignment = nn.Parameter(torch.zeros(clusters, width))
        self.weigh = None if term_weights == "none" else TermWeights(width)
        self._as_printed, self._unit_clusters = term_weights == "vector", unit_clusters

    @torch.no_grad()
    def start(self, centres: Tensor, sample: Tensor) -> None:
        """Start from k-means, with the nearest centre about ten times as likely as the second."""
        directions = functional.normalize(centres)
        best = (sample @ directions.T).topk(min(2, len(centres))).values
        self.centres.copy_(centres)
        self.assignment.copy_(directions * 2.3 / (best[:, 0] - best[:, -1]).mean().clamp(min=0.05))

    def sums(self, pack: Pack) -> Tensor:
        """Return Eq. 1 for each document. The sums of a document's pieces add up."""
        weights: Any = 1.0 if self.weigh is None else self.weigh(pack)
        if self.weigh is not None and self.weigh.halved:
            # Each new shape of a 16-bit product is compiled, so here padding costs less.
            grid = pack.grid()
            if self._as_printed or grid.numel() > _MOST_PADDING * len(pack.words):
                pack = pack._replace(words=pack.words.float())
            else:
                words, weights = (
                    rows.index_select(0, grid.ravel()).view(*grid.shape, -1).bfloat16()
                    for rows in (pack.words, weights)
                )
                pack = pack._replace(words=words)
        logits = pack.words @ self.assignment.to(pack.words.dtype).T
        assigned = (weights * logits if self._as_printed else logits).softmax(-1)
        shares = weights * assigned
        return residual_sums(pack, shares, assigned if self._as_printed else shares, self.centres)

    def finish(self, sums: Tensor) -> Tensor:
        if not self._unit_clusters:
            return functional.normalize(sums.flatten(1))
        lengths = _Lengths.apply(sums)
        gains = 1 / (lengths + 1)  # the 1 keeps a cluster that has next to nothing from growing
        whole = (gains * lengths).norm(dim=1, keepdim=True).clamp(min=1e-12)
        return (sums * (gains / whole)).flatten(1)


class Head(nn.Module):
    """Gives a unit vector's cosine with each class's prototype.

    A prototype of several parts, one a cluster, has a share that is the same in all of them. A
    class of few examples then learns from its words whichever clusters they fall in.
    """

    def __init__(self, classes: int, parts: int, width: int) -> None:
        super().__init__()
        self.own = nn.Parameter(torch.randn(classes, parts, width) / 100)
        self.shared = nn.Parameter(torch.zeros(classes, 1, width)) if parts > 1 else 0
        self.precision = torch.float32

    def prototypes(self) -> Tensor:
        return (self.own + self.shared).flatten(1)

    def forward(self, vectors: Tensor) -> Tensor:
        prototypes = self.prototypes()
        products = vectors.to(self.precision) @ prototypes.to(self.precision).T
        return products.float() / _Lengths.apply(prototypes).T


def balanced_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy, each document weighted by 1 minus its class's share of the batch."""
    shares = torch.bincount(labels) / len(labels)
    return (
        (1 - shares[labels]) * functional.cross_entropy(logits, labels, reduction="none")
    ).mean()
