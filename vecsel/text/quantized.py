"""A quantized model, run by our own kernel. This path imports neither torch nor OpenVINO."""

import math
import mmap
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite.binding import get_host_cpu_features

from vecsel.errors import ModelError
from vecsel.records import Floats
from vecsel.simd.lanes import LANES
from vecsel.simd.tiles import TILE_GROUPS, TILE_ROWS
from vecsel.store.arrays import ArrayFile, aligned_bytes, expand_runs
from vecsel.text.encoder import unit_rows
from vecsel.text.layers import LINEARS, Linear, Network, Pack, Work, run_network
from vecsel.text.reference import Profile, Task
from vecsel.text.tokens import Tokenizing, packs
from vecsel.threads import in_chunks

_PACK_TOKENS = 768
_FEW_TOKENS = 10  # too few for their rounding to even out in the mean, so they get a second pass


def bytes_are_fastest() -> bool:
    """Tell whether this processor has AVX-512 VNNI, and no matrix unit that would beat it."""
    features = get_host_cpu_features()
    return bool(features.get("avx512vnni") and not features.get("amx-bf16"))


def _floats(*shape: int) -> Floats:
    return aligned_bytes(4 * math.prod(shape)).view(np.float32).reshape(shape)


class QuantizedModel(Tokenizing):
    def __init__(self, folder: Path, profile: dict[str, Any], *, float32: bool = False) -> None:
        super().__init__(folder)
        self.profile = Profile(**profile)
        with (folder / "model.bin").open("rb") as file:
            self._file = ArrayFile(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), file.name)
        arrays = self._file.arrays
        heads, self._unit = arrays["build"].tolist()
        self._network = Network._make(
            [Linear._make(arrays[f"{name}.{part}"] for part in Linear._fields) for name in LINEARS]
            + [
                arrays["norms"],
                arrays["words"],
                arrays["positions"],
                arrays["epsilon"].item(),
                heads,
            ]
        )
        self._works: list[Work] = []

    def intact(self) -> bool:
        return self._file.intact()

    def _new_work(self) -> Work:
        (most, width), inner = self._network.positions.shape, self._network.widening.after.shape[1]
        inner = max(inner, width)  # attention's output passes through the same room
        groups = -(-max(most, _PACK_TOKENS) // LANES) | 1  # odd, so that rows share no cache set
        return Work(
            _floats(groups, width, LANES),
            _floats(groups, 3 * width, LANES),
            _floats(width, groups * LANES),
            _floats(2, groups * LANES, LANES),
            *(
                _floats(TILE_GROUPS, rows, LANES)
                for rows in (inner, inner, inner // 4, 2, TILE_ROWS)
            ),
        )

    def _pack(self, encodings: list[Any]) -> Pack:
        ids = [encoding.ids for encoding in encodings]
        ids.append([0] * (-sum(map(len, ids)) % LANES))
        sizes, tokens = np.array(list(map(len, ids))), np.concatenate(ids).astype(np.int64)
        if tokens.max() >= len(self._network.words) or sizes.max() > len(self._network.positions):
            raise ModelError("the model has no vector for one of its tokenizer's tokens or places")
        texts = np.repeat(np.arange(len(sizes), dtype=np.float32), sizes)
        passes = 2 if len(ids[0]) <= _FEW_TOKENS else 1
        return Pack(tokens, expand_runs(0 * sizes, sizes), texts, passes)

    def _sums(self, encodings: list[Any]) -> Floats:
        vectors = np.zeros((len(encodings) + 1, self._network.words.shape[1]), np.float32)
        try:
            work = self._works.pop()
        except IndexError:
            work = self._new_work()
        run_network(self._network, self._pack(encodings), work, vectors)
        self._works.append(work)
        return vectors[:-1]

    def embed(self, texts: list[str], prompt: str, task: Task) -> Floats:
        encodings = self._encodings([prompt + text for text in texts])
        sizes = list(map(len, encodings))
        tokens = min(max(sum(sizes) // numba.config.NUMBA_NUM_THREADS, 6 * LANES), _PACK_TOKENS)
        batches = [
            batch
            for few in (False, True)
            for places in [(at for at, size in enumerate(sizes) if (size <= _FEW_TOKENS) == few)]
            for batch in packs(encodings, places, tokens)
        ]
        vectors = np.empty((len(texts), self._network.words.shape[1]), np.float32)

        def run(part: slice) -> None:
            for batch in batches[part]:
                vectors[batch] = self._sums([encodings[place] for place in batch])

        in_chunks(len(batches), run, most=1)
        return unit_rows(vectors) if self._unit else vectors / np.array(sizes, np.float32)[:, None]
