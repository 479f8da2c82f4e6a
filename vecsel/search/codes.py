"""Codes of the rows: of four bits, or fine ones of seven.

A value is about `center[j] + steps[j] * scales[row] * (code - zeros[j])`. Each row has its own
scale, so nothing is clipped. Each dimension has its own random zero, so rounding errors are
independent. The error of an estimate is therefore known for any data, sparse or unnormalised.
"""

import functools
from typing import NamedTuple

import numpy as np

from vecsel.jit import in_any_order, kernel
from vecsel.records import Doubles, Floats, Integers
from vecsel.search.exact import Table
from vecsel.simd.rows import LINE
from vecsel.store.arrays import aligned_bytes
from vecsel.weights import Moments, weigh_locally

_SAMPLE = 8192  # rows that the center and the steps are taken from


class Codes(NamedTuple):
    packed: Integers  # (n, w) uint8, w a multiple of 64; or, if fine, (n, 2w) int8
    scales: Floats  # (n,)
    center: Floats  # (d,)
    steps: Floats  # (d,)
    zeros: Floats  # (d,), between 7 and 8; or, if fine, 63 and 64
    worst: Floats  # (2,): the greatest squared length of a row's errors, and of `code - zeros`

    @property
    def fine(self) -> bool:
        return self.packed.dtype.kind == "i"


@kernel
def _weigh_rows(
    table: Table, weights: Floats, variance: Doubles, rows: Integers, out: Floats
) -> None:
    """Copy rows out; given a variance, each times its document's local weights."""
    for place in range(len(rows)):
        row = rows[place]
        spread = table.spread_of[table.document_of[row]] if len(variance) else -1
        if spread >= 0:
            weigh_locally(table.vectors[row], table.spreads[spread], variance, out[place])
        else:
            for j in range(len(weights)):
                out[place, j] = table.vectors[row, j] * weights[j]


@in_any_order
def _note_lengths(raised: Floats, codes: Codes) -> None:
    """Update `worst` with a row whose codes are these values, rounded down."""
    errors = sizes = np.float32(0)
    for j in range(len(raised)):
        code = np.float32(np.int32(raised[j]))
        error, size = raised[j] - code - np.float32(0.5), code - codes.zeros[j]
        errors, sizes = errors + error * error, sizes + size * size
    codes.worst[0], codes.worst[1] = max(codes.worst[0], errors), max(codes.worst[1], sizes)


@kernel
def _quantize(values: Floats, codes: Codes, start: int) -> None:
    """Write the codes of `values`, which this overwrites, from row `start` on."""
    width, dimension = codes.packed.shape[1], values.shape[1]
    reach = np.float32(np.floor(codes.zeros[0]) + 0.49)
    for place in range(len(values)):
        value, packed = values[place], codes.packed[start + place]
        for j in range(dimension):
            value[j] = (value[j] - codes.center[j]) / codes.steps[j]
        top = np.int32(0)
        for j in range(dimension):  # sizes sort as their bits do, and integers vectorise
            top = max(top, np.int32(np.float32(value[j]).view(np.int32) & 0x7FFFFFFF))
        scale = max(np.int32(top).view(np.float32) / reach, np.float32(1e-20))
        codes.scales[start + place] = scale
        for j in range(dimension):
            value[j] = value[j] / scale + codes.zeros[j] + np.float32(0.5)
        _note_lengths(value, codes)
        for j in range(width):
            packed[j] = 0
        for j in range(min(width, dimension)):
            packed[j] = np.int32(value[j])
        for j in range(dimension - width):
            packed[j] |= np.int32(value[np.uint64(width + j)]) << 4


def code_width(dimension: int) -> int:
    return -(-dimension // (2 * LINE)) * LINE


def weighted_rows(table: Table, weights: Floats, variance: Doubles, rows: Integers) -> Floats:
    values = np.empty((len(rows), len(weights)), np.float32)
    _weigh_rows(table, weights, variance, rows.astype(np.int64, copy=False), values)
    return values


def make_codes(table: Table, weights: Floats, variance: Doubles, *, fine: bool = False) -> Codes:
    """Quantize a segment's vectors times `weights` or, given a variance, times local weights."""
    count, dimension = table.vectors.shape
    weighed = functools.partial(weighted_rows, table, weights, variance)
    sample = Moments.of(weighed(np.arange(0, count, -(-count // _SAMPLE))))
    steps = np.array(np.sqrt(sample.variance), np.float32)
    steps = steps.clip(min=max(1e-3 * float(steps.max()), 1e-18))
    kind, size, middle = (np.int8, 2, 63) if fine else (np.uint8, 1, 7)
    packed = aligned_bytes(count * size * code_width(dimension)).view(kind).reshape(count, -1)
    zeros = np.random.default_rng(0).uniform(middle, middle + 0.999, len(steps)).astype(np.float32)
    center = sample.mean.astype(np.float32)
    codes = Codes(
        packed, np.empty(count, np.float32), center, steps, zeros, np.zeros(2, np.float32)
    )
    for start in range(0, count, 256):
        _quantize(weighed(np.arange(start, min(start + 256, count))), codes, start)
    for array in codes:
        array.flags.writeable = False  # as when read from a file, so one compilation serves both
    return codes
