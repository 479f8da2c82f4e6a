"""Products in eight bits, from the rounding of both sides on, against NumPy in float64."""

import numba
import numpy as np
import pytest
import torch

from vecsel.simd.building import AVX2_ONLY
from vecsel.simd.tiles import multiply_bytes
from vecsel.text.quantize import _DAMPING, round_weights_to_bytes
from vecsel.text.rounding import BYTE_ZERO, round_to_bytes


@numba.njit
def multiply(weights, tokens, rounded, steps, sums):
    round_to_bytes(tokens, rounded[0], steps)
    multiply_bytes(weights, rounded, sums, 16)


def hard_rows(count):
    """Eight rows that push a pair, a run or a whole sum to its limit, when times each other."""
    random, place = np.random.default_rng(0), np.arange(count)
    rows = [np.ones(count), random.choice([-1, 1], count), place < 2, place % 32 == 5]
    rows += [place % 32 < 6, (place % 4 < 2) - 1e-4, random.standard_cauchy(count)]
    return np.array([*rows, random.standard_normal(count)], np.float32)


@pytest.mark.parametrize("count", [64, 384, 4096])
def test_no_sum_overflows_even_for_tokens_that_follow_the_weights(count):
    rows = hard_rows(count)
    weights, scales = torch.tensor(rows.T), torch.tensor(np.abs(rows).max(axis=1) / 127)
    levels = round_weights_to_bytes(weights, scales, torch.eye(count)).double().numpy()
    stored = (levels + BYTE_ZERO).astype(np.uint8)
    assert np.abs(levels - rows.T / scales.numpy()).max() <= 0.501
    words = stored.reshape(-1, 4, 8).transpose(0, 2, 1).copy().view(np.int32)[..., 0]

    tokens = np.concatenate([rows, -1e6 * rows]).T.copy()
    tokens[:, -1] = 0
    rounded = np.empty((1, count // 2, 16), "f4")
    steps, sums = np.empty((2, 16), "f4"), np.empty((1, 8, 16), "f4")
    multiply(words, tokens, rounded, steps, sums)

    kept = rounded[0, : count // 4].view(np.int8).reshape(-1, 16, 4).transpose(0, 2, 1) * 1.0
    if AVX2_ONLY:  # every second row after the words has the multiples for a run's two halves
        multiples = rounded[0, count // 4 + 1 :: 2][: count // 32].view(np.int16).reshape(-1, 16, 2)
        kept *= multiples.transpose(0, 2, 1).repeat(8, axis=0).repeat(2, axis=1)
    kept = kept.reshape(count, 16)
    assert (np.abs(kept * steps[0] - tokens) <= np.abs(tokens).max(axis=0) / 63).all()
    np.testing.assert_allclose(sums[0] - steps[1], levels.T @ kept, rtol=1e-6, atol=16)


def test_weights_are_rounded_as_in_the_gptq_paper():
    random = np.random.default_rng(0)
    inputs = (random.normal(size=(500, 192)) @ random.normal(size=(192, 192))).astype("f4")
    weights = random.normal(scale=5, size=(192, 40)).astype("f4")
    ours = round_weights_to_bytes(torch.tensor(weights), torch.ones(40), torch.tensor(inputs))

    moments = inputs.T.astype("f8") @ inputs
    inverse = np.linalg.inv(moments + _DAMPING * moments.diagonal().mean() * np.eye(192))
    theirs = weights.astype("f8")
    for row, own in enumerate(theirs):
        theirs[row:] -= np.outer(inverse[row:, row] / inverse[row, row], own - own.round())
        inverse[row:, row:] -= np.outer(inverse[row:, row], inverse[row, row:]) / inverse[row, row]
    assert np.mean(ours.numpy() == theirs.round()) > 0.99
    assert np.mean(weights.round() == theirs.round()) < 0.9
