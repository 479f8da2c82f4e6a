"""Signs of the rows: a rough estimate of a score from one cache line, where codes take several.

Rows and queries are centred and scaled as for the codes, then turned by a fixed random rotation.
After it, the error of an estimate from signs is known whatever the data, as in RaBitQ.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecsel.jit import in_any_order, inlined, kernel
from vecsel.records import Doubles, Float, Floats, Int, Integers
from vecsel.search.codes import Codes, weighted_rows
from vecsel.search.estimates import Estimator, tail_deviations
from vecsel.search.exact import Table
from vecsel.simd.lanes import LANES, ROUNDER, Lanes, load, magnitude, not_under, splat, store, total
from vecsel.simd.mismatches import count_mismatches, tabulate
from vecsel.simd.rows import LINE, gather
from vecsel.store.arrays import aligned_floats

_STEP = 0.586  # between a query's eight levels, in standard deviations
_GAIN_BITS = 32  # these end a row, in place of its last signs
_HADAMARD = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 4)


class Signs(NamedTuple):
    lines: Floats  # (n, D / 32): bits, and last a gain that makes them the row's best stand-in
    center: Floats  # (d,)
    steps: Floats  # (d,)
    flips: Floats  # (2, D): the rotation's random signs


class Probe(NamedTuple):
    """Room for one query."""

    turned: Floats  # (D,)
    planes: NDArray[np.uint16]  # (4, D / 16): three bits a dimension, and the bytes that count
    tables: NDArray[np.uint8]  # (D / 8, 32): the planes in another form, for some processors


def turned_size(dimension: int) -> int:
    """Return D, a power of two whose bits fill whole lines."""
    return max(1 << (dimension - 1).bit_length(), 8 * LINE)


def sign_allowance(recall: float) -> float:
    """Do as `error_allowance` for a scan's signs, which may then lose half of what may be lost."""
    return tail_deviations(recall) - 0.4


def new_probe(signs: Signs) -> Probe:
    size = signs.flips.shape[1]
    planes, tables = np.empty((4, size // LANES), np.uint16), np.empty((size // 8, 32), np.uint8)
    return Probe(np.empty(size, np.float32), planes, tables)


@inlined
def _rotate(values: Floats, used: Int, flips: Floats) -> None:
    """Pad the first values with zeros, then twice flip them and take Hadamard's transform."""
    for j in range(used, len(values)):
        values[np.uint64(j)] = 0
    for turn in range(2):
        for at in range(0, len(values), LANES):
            store(values, at, load(values, at) * load(flips, (turn, at)))
        for at in range(0, len(values), LANES):
            mixed = splat(0)
            for lane in range(LANES):
                mixed = mixed + load(_HADAMARD, lane) * values[np.uint64(at + lane)]
            store(values, at, mixed)
        half = LANES
        while half < len(values):
            for start in range(0, len(values), 2 * half):
                for at in range(start, start + half, LANES):
                    low, high = load(values, at), load(values, at + half)
                    store(values, at, low + high)
                    store(values, at + half, low - high)
            half *= 2


@kernel
def _take_signs(rows: Floats, scales: Floats, signs: Signs, lines: Floats, turned: Floats) -> None:
    """The codes' `scales` keep the squares within float32."""
    for row in range(len(rows)):
        for j in range(rows.shape[1]):
            turned[j] = (rows[row, j] - signs.center[j]) / (signs.steps[j] * scales[row])
        _rotate(turned, rows.shape[1], signs.flips)
        bits, sizes, squares = lines[row].view(np.uint16), splat(0), splat(0)
        for at in range(0, len(turned), LANES):
            values = load(turned, at)
            bits[np.uint64(at // LANES)], squares = not_under(values, 0), squares + values * values
            if at < len(turned) - _GAIN_BITS:
                sizes = sizes + magnitude(values)
        lines[row, -1] = scales[row] * (total(squares) / max(total(sizes), 1e-30))


def make_signs(table: Table, codes: Codes, weights: Floats, variance: Doubles) -> Signs:
    """The weights and the variance must be those of the codes."""
    count, size = len(table.vectors), turned_size(len(weights))
    flips = np.array(np.random.default_rng(0).choice([-1, 1], (2, size)) / np.sqrt(size), "f4")
    lines = aligned_floats(count, size // 32)
    signs, turned = Signs(lines.view(), codes.center, codes.steps, flips), aligned_floats(size)
    signs.lines.flags.writeable = flips.flags.writeable = False  # as when read from a file
    for start in range(0, count, 256):
        rows = weighted_rows(table, weights, variance, np.arange(start, min(start + 256, count)))
        _take_signs(rows, codes.scales[start:], signs, lines[start:], turned)
    return signs


@in_any_order
def _fold(signs: Signs, values: Floats, turned: Floats) -> tuple[Float, Float]:
    """Write a query times the steps, at length 1. Return its length, and the center's score."""
    squares = offset = size = 0.0
    for j in range(len(values)):
        term = np.float64(values[j]) * signs.center[j]
        offset, size = offset + term, size + abs(term)
        squares += (np.float64(values[j]) * signs.steps[j]) ** 2
    gain = 1 / max(np.sqrt(squares), 1e-300)
    for j in range(len(values)):
        turned[j] = np.float64(values[j]) * signs.steps[j] * gain
    return np.sqrt(squares), offset + 3e-7 * size + 1e-30  # the exact scores are rounded too


@inlined
def start_signs(signs: Signs, values: Floats, errors: Float, probe: Probe) -> Estimator:
    """Round a weighted query to eight levels a dimension, and keep their bits in `probe`."""
    turned, planes, tables = probe
    length, offset = _fold(signs, values, turned)
    _rotate(turned, len(values), signs.flips)
    count, per_step = len(turned) - _GAIN_BITS, np.sqrt(len(turned)) / _STEP
    own = product = squares = splat(0)
    planes.fill(0)
    for word in range(count // LANES):
        value = load(turned, word * LANES)
        level = min(max(value * per_step + 3.5, 0), 7) + ROUNDER - ROUNDER
        for least in range(1, 8):  # the bits that change on the way up to a level
            reached = not_under(level, least)
            for plane in range(3):
                planes[plane, word] ^= reached * (least % (1 << plane) == 0)
        planes[3, word], odd = 0x0101, 2 * level - 7
        own, product, squares = own + value * value, product + odd * value, squares + odd * odd
    tabulate(planes, tables)
    gain, share = total(own) / max(total(product), 1e-30), count / len(turned)
    lost = max(gain * gain * total(squares) - total(own), 0)
    error = np.sqrt(share * (1 - 2 * share / np.pi) + lost)
    unit, allowance = length * gain, errors * error * length
    return Estimator(offset, -2 * unit, 7 * count * unit, allowance, length)


@inlined
def rough_scores(estimator: Estimator, gains: Lanes, counts: Lanes) -> tuple[Lanes, Lanes]:
    """Return rows' likely scores, and the most that they may score."""
    scores = estimator.offset + gains * (estimator.unit * counts + estimator.shift)
    return scores, scores + gains * estimator.allowance


@inlined
def estimate_roughly(
    signs: Signs, rows: Integers, at: Int, probe: Probe, estimator: Estimator
) -> tuple[Lanes, Lanes]:
    """The same for sixteen rows, from `at` on."""
    gains = gather(signs.lines[:, -1], rows, at)
    counts = count_mismatches(signs.lines, rows, at, probe.planes, probe.tables)
    return rough_scores(estimator, gains, counts)
