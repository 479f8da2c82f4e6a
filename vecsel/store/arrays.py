"""The one file format: named arrays, aligned for mapping, with a checksum for each block."""

import math
import mmap
import struct
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from vecsel.errors import FormatError
from vecsel.records import Floats, Integers, Mask

ALIGNMENT = 64
BLOCK = 1 << 14
_WORD = struct.Struct("<Q")
_TRAILER = struct.Struct("<3Q")  # where the checksums start, where the table does, their checksum
_DTYPES = ("u1", "<u2", "<i4", "<i8", "<u8", "<f4", "<f8")


def expand_runs(starts: Integers, counts: Integers) -> Integers:
    """Return the numbers of consecutive runs, joined."""
    shifts: Integers = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    return shifts + np.arange(len(shifts))


class ArrayWriter:
    """Writes arrays one after another through `write`."""

    def __init__(self, write: Callable[[Any], object]) -> None:
        self._write, self._size = write, 0
        self._block, self._filled, self._sums = xxh3_64(), 0, bytearray()
        self._table: dict[str, tuple[str, list[int], int]] = {}

    def _end_block(self) -> None:
        self._sums += _WORD.pack(self._block.intdigest())
        self._block, self._filled = xxh3_64(), 0

    def _put(self, data: Any) -> None:
        if not (view := memoryview(data)).nbytes:
            return
        view = view.cast("B")
        self._write(view)
        self._size += len(view)
        for end in range(BLOCK - self._filled, len(view) + BLOCK, BLOCK):
            self._block.update(piece := view[max(end - BLOCK, 0) : end])
            self._filled += len(piece)
            if self._filled == BLOCK:
                self._end_block()

    def stream(
        self, name: str, dtype: str, row_shape: tuple[int, ...], pieces: Iterable[Any]
    ) -> None:
        """Write an array whose bytes arrive in contiguous pieces."""
        offset = self._size
        for piece in pieces:
            self._put(piece)
        rows = (self._size - offset) // (np.dtype(dtype).itemsize * math.prod(row_shape))
        self._table[name] = (dtype, [rows, *row_shape], offset)
        self._put(bytes(-self._size % ALIGNMENT))
        if self._filled:
            self._end_block()

    def add(self, name: str, dtype: str, array: NDArray[Any]) -> None:
        self.stream(name, dtype, array.shape[1:], [np.ascontiguousarray(array, dtype)])

    def finish(self) -> None:
        places = _WORD.pack(self._size) + _WORD.pack(self._size + len(self._sums))
        tail = bytes(self._sums) + orjson.dumps(self._table) + places
        self._write(tail + _WORD.pack(xxh3_64_intdigest(tail)))


class ArrayFile:
    """Read-only views of the arrays in a buffer. `label` names it in errors."""

    def __init__(self, buffer: Any, label: str) -> None:
        self.buffer, self.label, self._view = buffer, label, memoryview(buffer)
        self.arrays: dict[str, NDArray[Any]] = {}
        self.offsets: dict[str, int] = {}
        self._blocks: dict[str, tuple[memoryview, NDArray[np.uint64]]] = {}  # bytes, checksums
        try:
            self._read_table()
        except (struct.error, ValueError, TypeError, AttributeError, OverflowError) as error:
            raise self.damaged("it is cut short, or its table of contents has changed") from error

    def _read_table(self) -> None:
        view, end = self._view, 0
        sums_at, table_at, self.checksum = _TRAILER.unpack(view[-_TRAILER.size :])
        if xxh3_64_intdigest(view[sums_at : -_WORD.size]) != self.checksum:
            raise ValueError("checksum")
        sums = np.frombuffer(view[sums_at:table_at], "<u8")
        table = orjson.loads(view[table_at : -_TRAILER.size][:4096])
        for name, (dtype, shape, offset) in table.items():
            if dtype not in _DTYPES or offset != end or min(shape) < 0:
                raise ValueError(name)
            array = np.frombuffer(view[:sums_at], dtype, math.prod(shape), offset).reshape(shape)
            array.flags.writeable = False
            end += array.nbytes + -array.nbytes % ALIGNMENT
            count = -(-array.nbytes // BLOCK)
            self.arrays[name], self.offsets[name] = array, offset
            self._blocks[name], sums = (view[offset:end], sums[:count].reshape(count)), sums[count:]
        if end != sums_at:
            raise ValueError("gap")

    def damaged(self, reason: str) -> FormatError:
        return FormatError(f"{self.label} is damaged: {reason}; restore the index from a copy")

    def check_length(self) -> None:
        """Raise if a mapped file has been cut, since reading past its end kills the process."""
        if isinstance(self.buffer, mmap.mmap) and self.buffer.size() < len(self._view):
            raise self.damaged("it was cut short while it was open")

    def _changed_blocks(self, name: str, blocks: Iterable[int]) -> list[int]:
        view, sums = self._blocks[name]
        return [
            block
            for block in blocks
            if xxh3_64_intdigest(view[block * BLOCK : (block + 1) * BLOCK]) != sums.item(block)
        ]

    def changed(self, name: str, starts: Integers, stops: Integers) -> Mask:
        """Tell for each range of an array's bytes whether a block under it has changed."""
        count = len(self._blocks[name][1])
        firsts = starts.clip(0) // BLOCK
        ends = np.where(stops > starts, np.minimum(-(-stops // BLOCK), count), firsts)
        blocks = np.unique(expand_runs(firsts, (ends - firsts).clip(0)))
        bad = np.array(self._changed_blocks(name, blocks.tolist()), np.int64)
        return np.asarray(bad.searchsorted(ends) > bad.searchsorted(firsts))

    def intact(self, *names: str) -> bool:
        """Read every byte of these arrays, by default of all, and tell whether none has changed."""
        return not any(
            self._changed_blocks(name, range(len(self._blocks[name][1])))
            for name in names or self.arrays
        )


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Return memory that starts on a cache line. NumPy asks for huge pages for large blocks."""
    block = np.empty(size + ALIGNMENT, np.uint8)
    skip = -block.ctypes.data % ALIGNMENT
    return block[skip : skip + size]


def aligned_floats(*shape: int) -> Floats:
    return aligned_bytes(4 * math.prod(shape)).view(np.float32).reshape(shape)
