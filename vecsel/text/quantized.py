"""A quantized model, run by our own kernel. This path imports neither torch nor OpenVINO."""

import contextlib
import mmap
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite.binding import get_host_cpu_features

from vecsel.errors import ModelError
from vecsel.records import Floats
from vecsel.simd.lanes import LANES
from vecsel.simd.tiles import TILE_GROUPS, TILE_ROWS
from vecsel.store.arrays import ArrayFile, aligned_floats
from vecsel.text.encoder import unit_rows
from vecsel.text.layers import (
    BOARD,
    LINEARS,
    Build,
    Linear,
    Network,
    Pack,
    Work,
    run_network,
    take_pieces,
)
from vecsel.text.reference import Profile, Task
from vecsel.text.tokens import Tokenizing, packs
from vecsel.threads import Spares, in_chunks

_PACK_TOKENS = 768
_PATIENCE = 100_000  # idle looks, or a few milliseconds, after which a helper leaves
_FEW_TOKENS = 10


def fastest_bits() -> tuple[int, ...]:
    """Return the sizes of integer in which our kernel beats OpenVINO here, quickest first."""
    features = get_host_cpu_features()
    if features.get("avx512vnni"):
        return () if features.get("amx-bf16") else (8, 16)
    # Without VNNI, AVX-512 multiplies as many floats at once as AVX2 does int16.
    return (8, 16) if features.get("avx2") and not features.get("avx512f") else ()


def _evens_out(ids: list[int]) -> bool:
    """Tell whether a text's rounding to eight bits evens out in the mean of its tokens.

    Equal tokens are rounded alike, so a token that comes twice counts for less than two.
    """
    squares = sum([count * count for count in Counter(ids).values()])
    return len(ids) ** 2 > _FEW_TOKENS * squares


class QuantizedModel(Tokenizing):
    def __init__(self, folder: Path, profile: dict[str, Any], bits: int) -> None:
        """With sixteen `bits`, no text gets eight."""
        super().__init__(folder)
        self.profile, self.bits = Profile(**profile), bits
        with (folder / "model.bin").open("rb") as file:
            self._file = ArrayFile(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), file.name)
        arrays = self._file.arrays
        self.build = Build(*arrays["build"].tolist())
        linears = tuple(
            Linear._make(arrays[f"{name}.{part}"] for part in Linear._fields) for name in LINEARS
        )
        self._network = Network._make(
            [linears]
            + [arrays[name] for name in ("norms", "words", "positions", "biases")]
            + [arrays["epsilon"].item(), self.build]
        )
        self._works: Spares[Work] = Spares()
        self._busy: set[int] = set()  # the threads that are encoding
        self._helper = ThreadPoolExecutor(1)  # starting one for each query would cost a fifth more

    def intact(self) -> bool:
        return self._file.intact()

    def _new_work(self) -> Work:
        most, width = self._network.positions.shape
        inner = max(linear.after.shape[1] for linear in self._network.linears)
        groups = -(-max(most, _PACK_TOKENS) // LANES) | 1  # odd, so that rows share no cache set
        tiles = aligned_floats(2, TILE_GROUPS, TILE_ROWS, LANES)
        tiles.fill(0)  # a product may skip lanes, which must not hold NaN
        return Work(
            aligned_floats(groups, width, LANES),
            aligned_floats(groups, width, LANES),
            aligned_floats(width, groups * LANES // 2),
            aligned_floats(3 * self.build.heads, groups * LANES),
            aligned_floats(1, groups * LANES, LANES),
            aligned_floats(TILE_GROUPS, inner, LANES),
            aligned_floats(inner, LANES),
            aligned_floats(TILE_GROUPS, inner // 2, LANES),
            aligned_floats(TILE_GROUPS, 2, LANES),
            tiles,
        )

    def _pack(self, tokens: list[list[int]], grade: int) -> Pack:
        ids, sizes = [id for own in tokens for id in own], list(map(len, tokens))
        network, count = self._network, len(ids)
        ids += [0] * (-count % LANES)
        sizes.append(-count % LANES)
        last = max(sizes) + self.build.padding
        if max(ids) >= len(network.words) or last >= len(network.positions):
            raise ModelError("the model has no vector for one of its tokenizer's tokens or places")
        texts = np.arange(len(sizes), dtype=np.float32).repeat(sizes)
        return Pack(np.array(ids, np.int64), texts, count, grade, np.zeros(BOARD, np.int64))

    def _sums(self, tokens: list[list[int]], grade: int, *, alone: bool) -> Floats:
        """A pack that is `alone` gets a second core, unless another thread is encoding."""
        vectors = np.zeros((len(tokens), self._network.words.shape[1]), np.float32)
        work = self._works.take() or self._new_work()
        pack, thread = self._pack(tokens, grade), threading.get_ident()
        try:
            self._busy.add(thread)
            if alone and len(self._busy) == 1 and numba.config.NUMBA_NUM_THREADS > 1:
                with contextlib.suppress(RuntimeError):  # Python is shutting down
                    self._helper.submit(take_pieces, self._network, pack, work, 1, _PATIENCE)
            run_network(self._network, pack, work, vectors)
        finally:
            self._busy.discard(thread)
        self._works.append(work)
        return vectors

    def embed(self, texts: list[str], prompt: str, task: Task) -> Floats:
        ids = [own.ids for own in self._encodings([prompt + text for text in texts])]
        sizes = list(map(len, ids))
        grades = [int(self.bits == 8 and _evens_out(own)) for own in ids]
        tokens = min(max(sum(sizes) // numba.config.NUMBA_NUM_THREADS, 6 * LANES), _PACK_TOKENS)
        batches = [
            batch
            for kind in set(grades)
            for batch in packs(ids, (at for at, own in enumerate(grades) if own == kind), tokens)
        ]
        vectors = np.empty((len(texts), self._network.words.shape[1]), np.float32)

        def run(part: slice) -> None:
            for batch in batches[part]:
                own = [ids[place] for place in batch]
                vectors[batch] = self._sums(own, grades[batch[0]], alone=len(batches) == 1)

        in_chunks(len(batches), run, most=1)
        if self.build.mean:
            vectors /= np.array(sizes, np.float32)[:, None]
        return unit_rows(vectors) if self.build.unit else vectors
