"""Two ways to find the best rows of a half-precision matrix, behind one interface."""

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
import torch

from vecsel.devices import import_faiss
from vecsel.records import Floats, Integers, Mask

GROUP = 128  # rows that are first ranked together, by the best of them
_SCORES = 1 << 29  # held at once
_ROOM = 6 * _SCORES  # bytes to leave free, for those and for the encoder


class Scanner(Protocol):
    def best(self, queries: Floats, k: int, mask: Mask | None) -> tuple[Floats, Integers]:
        """Return the (queries, k) best rough scores and their rows, best first, within `mask`."""
        ...


def has_room(device: str, rows: int, dimension: int) -> bool:
    if not device.startswith("cuda"):
        return True
    torch.cuda.empty_cache()
    return bool(torch.cuda.mem_get_info(device)[0] > 2 * rows * dimension + _ROOM)


def _padded(size: int, unit: int) -> int:
    return size + -size % unit


class TorchScanner:
    def __init__(self, device: str, shape: tuple[int, int], pieces: Iterable[Floats]) -> None:
        # Tensor cores want multiples of 8.
        size = _padded(shape[0], GROUP), _padded(shape[1], 8)
        self._matrix, self._rows = torch.zeros(size, dtype=torch.half, device=device), 0
        for piece in pieces:
            start, self._rows = self._rows, self._rows + len(piece)
            self._matrix[start : self._rows, : shape[1]] = torch.from_numpy(piece).to(device)
        self._hidden: tuple[Mask | None, Any] = None, None

    def _outside(self, mask: Mask) -> Any:
        if self._hidden[0] is not mask:
            self._hidden = mask, torch.from_numpy(~mask).to(self._matrix.device)
        return self._hidden[1]

    def _best(self, queries: Any, k: int, mask: Mask | None) -> tuple[Any, Any]:
        scores = queries @ self._matrix.T
        scores[:, self._rows :] = -torch.inf
        if mask is not None:
            scores[:, : self._rows].masked_fill_(self._outside(mask), -torch.inf)
        # The k best rows lie in the k best groups, and a maximum is far cheaper than a top k.
        groups = scores.view(len(queries), -1, GROUP)
        chosen = groups.amax(2).topk(min(k, groups.shape[1]), sorted=False).indices
        values, places = (
            groups.gather(1, chosen[:, :, None].expand(-1, -1, GROUP)).flatten(1).topk(k)
        )
        return values, chosen.gather(1, places // GROUP) * GROUP + places % GROUP

    @torch.inference_mode()
    def best(self, queries: Floats, k: int, mask: Mask | None) -> tuple[Floats, Integers]:
        halves = np.zeros((len(queries), self._matrix.shape[1]), np.float16)
        halves[:, : queries.shape[1]] = queries
        pieces = torch.from_numpy(halves).to(self._matrix.device)
        found = [
            self._best(some, k, mask) for some in pieces.split(max(_SCORES // len(self._matrix), 1))
        ]
        scores, rows = (torch.cat(column).cpu().numpy() for column in zip(*found, strict=True))
        return scores.astype(np.float32), rows


class FaissScanner:
    """FAISS's GPU indexes ignore selectors without a word, and stop at a k of 2,048."""

    _resources: Any = None  # a stream and working memory, which all indexes share

    def __init__(self, device: str, shape: tuple[int, int], pieces: Iterable[Floats]) -> None:
        self._index = self.new_index(device, shape[1])
        for piece in pieces:
            self._index.add(piece)

    @staticmethod
    def is_installed() -> bool:
        return bool(import_faiss().get_num_gpus())

    @staticmethod
    def can_serve(k: int, mask: Mask | None) -> bool:
        return mask is None and k <= 2048

    @classmethod
    def new_index(cls, device: str, dimension: int) -> Any:
        faiss = import_faiss()
        cls._resources = cls._resources or faiss.StandardGpuResources()
        options = faiss.GpuIndexFlatConfig()
        options.device, options.useFloat16 = torch.device(device).index or 0, True
        return faiss.GpuIndexFlatIP(cls._resources, dimension, options)

    def best(self, queries: Floats, k: int, mask: Mask | None) -> tuple[Floats, Integers]:
        scores, rows = self._index.search(queries, k)
        return scores, rows
