"""The products of a tile, against NumPy. test_routes.py runs this for other processors too."""

import numba
import numpy as np
import pytest

from vecsel.simd.building import AVX2_ONLY
from vecsel.simd.tiles import multiply_bytes, multiply_codes, multiply_pairs

# The ranges of the weights and of the values, and their type.
KINDS = [
    ((0, 255), (-127, 127), "i1"),
    ((-8000, 8000), (-2000, 2000), "i2"),
    ((-127, 127), (0, 15), "i1"),
    ((-16, 16) if AVX2_ONLY else (-127, 127), (0, 127), "i1"),
]
TESTED = range(AVX2_ONLY, len(KINDS))  # short sums need rounded bytes; see test_rounding.py


@numba.njit
def multiply(kind, weights, values, out):
    if kind == 0:
        multiply_bytes(weights, values, out, 48)
    elif kind == 1:
        multiply_pairs(weights, values, out)
    else:
        multiply_codes(weights, values, out)


@pytest.mark.parametrize("kind", TESTED)
def test_products_are_exact_up_to_the_largest_values(kind):
    (*ranges, dtype), random = KINDS[kind], np.random.default_rng(0)
    size = 4 // np.dtype(dtype).itemsize
    for groups in (1, 2, 3):
        shapes = (64, 8, size), (groups, 64, 16, size)
        weights, values = (
            random.integers(low, high + 1, shape)
            for (low, high), shape in zip(ranges, shapes, strict=True)
        )
        weights[:, 0], weights[:, 7], values[..., 3, :] = *ranges[0], ranges[1][1]
        out = np.empty((groups, 8, 16), np.float32)
        words = (side.astype(dtype).view(np.int32)[..., 0].copy() for side in (weights, values))
        multiply(kind, *words, out)
        np.testing.assert_array_equal(out, np.einsum("jri,gjli->grl", weights, values).astype("f4"))
