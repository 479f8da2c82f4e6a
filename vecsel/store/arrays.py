"""The one file format: named arrays, aligned for mapping, then their table and a checksum."""

import math
import mmap
import struct
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import orjson
import xxhash
from numpy.typing import NDArray

from vecsel.errors import FormatError

Buffer = bytes | mmap.mmap

ALIGNMENT = 64
_WORD = struct.Struct("<Q")
_DTYPES = ("u1", "<u2", "<i4", "<i8", "<u8", "<f4", "<f8")


class ArrayWriter:
    """Writes arrays one after another through `write`."""

    def __init__(self, write: Callable[[Any], object]) -> None:
        self._write = write
        self._hash = xxhash.xxh3_64()
        self._size = 0
        self._table: dict[str, tuple[str, list[int], int]] = {}

    def _put(self, data: Any) -> None:
        self._write(data)
        self._hash.update(data)
        self._size += memoryview(data).nbytes

    def stream(
        self, name: str, dtype: str, row_shape: tuple[int, ...], pieces: Iterable[Any]
    ) -> None:
        """Write an array whose bytes arrive in contiguous pieces."""
        self._put(bytes(-self._size % ALIGNMENT))
        offset = self._size
        for piece in pieces:
            self._put(piece)
        rows = (self._size - offset) // (np.dtype(dtype).itemsize * math.prod(row_shape))
        self._table[name] = (dtype, [rows, *row_shape], offset)

    def add(self, name: str, dtype: str, array: NDArray[Any]) -> None:
        self.stream(name, dtype, array.shape[1:], [np.ascontiguousarray(array, dtype)])

    def finish(self) -> int:
        """End the file and return its checksum."""
        table = orjson.dumps(self._table)
        self._put(table + _WORD.pack(len(table)))
        checksum = self._hash.intdigest()
        self._write(_WORD.pack(checksum))
        return checksum


class ArrayFile:
    """Read-only views of the arrays in a buffer. `label` names it in errors."""

    def __init__(self, buffer: Any, label: str) -> None:
        self.buffer, self.label = buffer, label
        self.arrays: dict[str, NDArray[Any]] = {}
        self.offsets: dict[str, int] = {}
        try:
            end = len(buffer) - 2 * _WORD.size
            size, self.checksum = struct.unpack_from("<QQ", buffer, end)
            table = orjson.loads(bytes(buffer[max(end - size, 0) : end][:4096]))
            for name, (dtype, shape, offset) in table.items():
                if dtype not in _DTYPES:
                    raise ValueError(dtype)
                array = np.frombuffer(buffer, dtype, math.prod(shape), offset).reshape(shape)
                array.flags.writeable = False
                self.arrays[name], self.offsets[name] = array, offset
        except (struct.error, ValueError, TypeError, AttributeError, OverflowError) as error:
            raise self.damaged("its table of contents cannot be read") from error

    def damaged(self, reason: str) -> FormatError:
        return FormatError(f"{self.label} is damaged: {reason}; restore the index from a copy")

    def verify(self) -> None:
        """Read every byte, and raise if one has changed."""
        if xxhash.xxh3_64_intdigest(memoryview(self.buffer)[: -_WORD.size]) != self.checksum:
            raise self.damaged("its checksum does not match")


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Return memory that starts on a cache line. NumPy asks for huge pages for large blocks."""
    block = np.empty(size + ALIGNMENT, np.uint8)
    skip = -block.ctypes.data % ALIGNMENT
    return block[skip : skip + size]
