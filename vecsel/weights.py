"""Variance weights, and the moments that they are made from."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from vecsel.jit import inlined, kernel
from vecsel.records import Doubles, Floats, Integers

PRIOR_PASSAGES = 30  # how many passages the global variance counts for in a document's weights


@kernel
def _sum_deviations(
    vectors: Floats, starts: Integers, stops: Integers, means: Doubles, spreads: Doubles
) -> None:
    """Add each run's mean and sum of squared deviations to zeroed (runs, d) arrays."""
    for run in range(len(starts)):
        mean, spread, first = means[run], spreads[run], vectors[starts[run]]
        # Deviations from the first row make a constant dimension's spread exactly zero.
        for row in range(starts[run], stops[run]):
            for j in range(len(mean)):
                deviation = np.float64(vectors[row, j]) - first[j]
                mean[j] += deviation
                spread[j] += deviation * deviation
        for j in range(len(mean)):
            shift = mean[j] / (stops[run] - starts[run])
            spread[j] = max(spread[j] - shift * mean[j], 0.0)
            mean[j] = first[j] + shift


def run_moments(vectors: Floats, starts: Integers, stops: Integers) -> tuple[Doubles, Doubles]:
    """Return the mean and the spread (passages times variance) of each run of rows."""
    means, spreads = np.zeros((2, len(starts), vectors.shape[1]))
    vectors = vectors.view()
    vectors.flags.writeable = False  # one array type, so one compilation
    _sum_deviations(vectors, np.array(starts, np.int64), np.array(stops, np.int64), means, spreads)
    return means, spreads


@dataclass(frozen=True, eq=False)
class Moments:
    """Count, mean and spread of a set of vectors. Sets add and subtract."""

    count: int
    mean: Doubles
    spread: Doubles
    peak: float  # the largest spread on the way here, which bounds the rounding error

    @classmethod
    def empty(cls, dimension: int) -> Self:
        return cls(0, np.zeros(dimension), np.zeros(dimension), 0.0)

    @classmethod
    def of(cls, vectors: Floats) -> Self:
        means, spreads = run_moments(vectors, np.array([0]), np.array([len(vectors)]))
        return cls(len(vectors), means[0], spreads[0], float(spreads.max()))

    def __add__(self, other: "Moments") -> "Moments":
        return self._combine(other, 1) if self.count else other

    def __sub__(self, other: "Moments") -> "Moments":
        return self._combine(other, -1)

    def _combine(self, other: "Moments", sign: int) -> "Moments":
        count = self.count + sign * other.count
        if count == 0:
            return Moments.empty(len(self.mean))
        gap, share = other.mean - self.mean, sign * other.count / count
        spread = np.maximum(self.spread + sign * other.spread + gap * gap * self.count * share, 0)
        return Moments(count, self.mean + gap * share, spread, max(self.peak, float(spread.max())))

    @property
    def imprecise(self) -> bool:
        """Whether subtraction has cancelled so many digits that the set must be summed afresh."""
        return bool(self.spread.max(initial=0) < 1e-4 * self.peak)

    @property
    def variance(self) -> Doubles:
        return self.spread / max(self.count, 1)


def variance_weights(spread: Doubles | Floats) -> Floats:
    """Return `v / max(v)`, or ones where nothing varies. Any multiple of v gives the same."""
    top = spread.max()
    return (spread / top).astype(np.float32, copy=False) if top else np.ones(len(spread), "f4")


@inlined
def weigh_locally(vector: Floats, spread: Floats, variance: Doubles, out: Floats) -> None:
    """Write `vector` times a document's weights for a search across documents."""
    total = variance_total = variance_top = 0.0
    for j in range(len(out)):
        total += spread[j]
        variance_total += variance[j]
        variance_top = max(variance_top, variance[j])
    # u / mean(u) * mean(g), with u = n*v + 30*V and g = V / max(V).
    gain = variance_total / variance_top / (total + PRIOR_PASSAGES * variance_total)
    for j in range(len(out)):
        out[j] = vector[j] * (spread[j] + PRIOR_PASSAGES * variance[j]) * gain


def local_drift(old: Doubles, new: Doubles) -> float:
    """Return about the largest share by which a change of variance moves such a weight."""
    return 3 * float(np.max(np.abs(new - old) / (old + 1e-3 * old.mean())))
