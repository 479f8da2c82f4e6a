"""Turns a BERT or an MPNet of sentence-transformers into the arrays that `layers` runs."""

import itertools
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg
import torch
from torch import Tensor, nn

from vecsel.simd.building import AVX2_ONLY
from vecsel.simd.lanes import LANES
from vecsel.simd.tiles import SHORT_RUN, TILE_ROWS
from vecsel.store.arrays import ArrayWriter
from vecsel.text.layers import LINEARS, Build, Linear
from vecsel.text.rounding import BYTE_ZERO, RUN_WEIGHTS_LENGTH, TURNED, WEIGHTS_LENGTH
from vecsel.text.samples import SAMPLE

# Only so many, the last, get eight bits, and at most two thirds of an MPNet's. Rounding the first
# three of all-mpnet-base-v2 so gives another vector for one text in 400.
_MOST_LAYERS = 8
_SAMPLE_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)  # of pieces of the sample
_SAMPLE_TEXTS = 32  # of each size
_SWAPPED = 0.6  # the largest share of a piece that is swapped for random tokens
_DAMPING = 0.2


def _of_kind(module: nn.Module, kind: type) -> list[Any]:
    return [child for child in module.modules() if isinstance(child, kind)]


def choices_of_bits(model: Any) -> tuple[int, ...]:
    """Return the sizes of number that are worth trying, quickest first."""
    names = [type(module).__name__ for module in model]
    if names not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        return ()
    config, pooling = model[0].auto_model.config, model[1].get_config_dict()
    if config.model_type not in ("bert", "mpnet") or pooling["pooling_mode"] not in ("mean", "cls"):
        return ()
    width, heads = config.hidden_size, config.num_attention_heads
    fits = not (width % TURNED or config.intermediate_size % TURNED or width // heads % TILE_ROWS)
    if not (fits and config.hidden_act == "gelu" and pooling["include_prompt"]):
        return ()
    # Only a mean over tokens evens the rounding to eight bits out.
    return (8, 16) if pooling["pooling_mode"] == "mean" else (16,)


def _sample_inputs(model: Any, linears: list[nn.Linear], pieces: int) -> list[Tensor]:
    """Return what each layer is given for the sample, and for pieces of it with other words."""
    inputs: dict[nn.Module, list[Tensor]] = {linear: [] for linear in linears}
    hooks = [
        linear.register_forward_pre_hook(
            lambda own, given: inputs[own].append(given[0].flatten(0, 1))
        )
        for linear in linears
    ]
    random, tokenizer = np.random.default_rng(0), model.tokenizer
    lines = (tokenizer(sentence)["input_ids"] for sentence in re.split(r"(?<=[.?!:])\s", SAMPLE))
    texts = [line[: model.max_seq_length] for line in lines]
    first, *_, last = texts[0]
    stream = np.array([id for text in texts for id in text[1:-1]])
    for size in _SAMPLE_SIZES * pieces:
        ids = np.roll(stream, random.integers(len(stream)))[: min(size, model.max_seq_length - 2)]
        others = random.integers(len(tokenizer) // 30, len(tokenizer) // 2, len(ids))
        swapped = random.random(len(ids)) < random.random() * _SWAPPED
        texts.append([first, *np.where(swapped, others, ids).tolist(), last])
    try:
        for _, same in itertools.groupby(sorted(texts, key=len), len):
            batch = torch.tensor(list(same))
            model[0].auto_model(input_ids=batch, attention_mask=torch.ones_like(batch))
    finally:
        for hook in hooks:
            hook.remove()
    return [torch.cat(inputs.pop(linear)) for linear in linears]


def _turned(rows: Tensor) -> Tensor:
    turn = torch.from_numpy(scipy.linalg.hadamard(TURNED, np.float32))
    return (rows.unflatten(1, (-1, TURNED)) @ turn).flatten(1)


def _shares(inputs: Tensor) -> Tensor:
    """Return how much of each input's error in a weight each later one makes up for.

    This is GPTQ in QuIP's form, which needs no inverse.
    """
    rows = inputs.numpy()
    moments = torch.from_numpy(rows.T @ rows)  # NumPy works out only half of a symmetric product
    moments += _DAMPING * moments.diag().mean() * torch.eye(len(moments))
    shares = torch.linalg.cholesky(moments.flip(0, 1)).flip(0, 1)
    return torch.div(shares, shares.diag())


def _round_weights(weights: Tensor, shares: Tensor) -> Tensor:
    weights = weights.contiguous()
    rounded, errors = torch.empty_like(weights), torch.empty_like(weights)
    for start in range(0, len(weights), TURNED):
        block = slice(start, start + TURNED)
        for row, own in enumerate(weights[block] + shares[:start, block].T @ errors[:start], start):
            wanted = own + shares[start:row, row] @ errors[start:row]
            rounded[row] = wanted.round().clamp(-127, 127)
            errors[row] = weights[row] - rounded[row]
    return rounded


def _run_lengths(weights: Tensor) -> Tensor:
    """Return for each output the greatest length of those weights that share a short sum."""
    return weights.unflatten(0, (-1, SHORT_RUN, 2, 2)).square().sum((1, 3)).amax((0, 1)).sqrt()


def round_weights_to_bytes(weights: Tensor, steps: Tensor, inputs: Tensor) -> Tensor:
    """Round (inputs, outputs) weights, and widen their `steps` wherever a sum could overflow."""
    shares, rounded = _shares(inputs), torch.empty_like(weights)
    if not AVX2_ONLY:
        return _round_weights(weights / steps, shares)
    left, lengths = torch.arange(len(steps)), _run_lengths(weights / steps)
    while len(left):
        steps[left] *= (1.005 * lengths[left] / RUN_WEIGHTS_LENGTH).clamp(min=1)
        rounded[:, left] = _round_weights(weights[:, left] / steps[left], shares)
        left = ((lengths := _run_lengths(rounded)) > RUN_WEIGHTS_LENGTH).nonzero()[:, 0]
    return rounded


def _linear(weights: Tensor, biases: Tensor, inputs: Tensor, bits: int) -> dict[str, Tensor]:
    """Centre the inputs, and even out their sizes with those of the weights that they meet."""
    centred = inputs - (mean := inputs.mean(0))
    sizes, meets = (rows.square().mean(0).sqrt() for rows in (centred, weights))
    gains = (meets.clamp(min=1e-3 * meets.mean()) / (sizes + 0.3 * sizes.mean())).sqrt()
    turned = _turned(weights / gains) / TURNED
    steps = turned.abs().amax(1).clamp(min=1e-20) / (2 ** (bits - 1) - 1)
    if bits == 8:
        levels = round_weights_to_bytes(turned.T, steps, _turned(centred * gains))
        rounded = (levels + BYTE_ZERO).to(torch.uint8)
    else:
        steps = steps.maximum(turned.norm(dim=1) / WEIGHTS_LENGTH)
        rounded = (turned.T / steps).round().to(torch.int16)
    tiles = rounded.reshape(-1, 32 // bits, len(steps) // TILE_ROWS, TILE_ROWS)
    words = tiles.permute(2, 0, 3, 1).contiguous().view(torch.int32)[..., 0]
    return {
        "fours" if bits == 8 else "pairs": words,
        "before": torch.stack([gains, -mean * gains], 1),
        "after": torch.stack([steps, biases + weights @ mean], 1),
    }


def _matrices(layer: nn.Module, heads: int) -> list[tuple[Tensor, Tensor]]:
    """Return the weights and the biases of each of `LINEARS`."""
    query, key, value, *others = _of_kind(layer, nn.Linear)
    gain = math.log2(math.e) / math.sqrt(query.out_features // heads)
    weights = torch.cat([query.weight * gain, key.weight, value.weight])
    biases = torch.cat([query.bias * gain, key.bias, value.bias])
    return [(weights, biases), *((other.weight, other.bias) for other in others)]


def _coarse(config: Any) -> Tensor:
    """Return which products run in eight bits: (`LINEARS`, grades of text, layers)."""
    count = config.num_hidden_layers
    coarse = torch.zeros(len(LINEARS), 2, count, dtype=torch.bool)
    layers = min(_MOST_LAYERS, 2 * count // 3 if config.model_type == "mpnet" else count)
    coarse[:, 1, count - layers :] = True
    # Rounding the first narrowing does most to the texts that lose most, in a foreign script.
    coarse[LINEARS.index("narrowing"), :, 0] = False
    return coarse


def _rounded(model: Any, wanted: Tensor, bits: int) -> list[list[dict[str, Tensor]]]:
    """Return, for each of `LINEARS`, the arrays of those layers that are `wanted` for it."""
    base, places = model[0].auto_model, wanted.T.nonzero().tolist()
    layers, heads = base.encoder.layer, base.config.num_attention_heads
    linears = [_of_kind(layers[at], nn.Linear)[2 + which] for at, which in places]
    inputs = _sample_inputs(model, linears, _SAMPLE_TEXTS if bits == 8 else 0) if places else []
    found: list[list[dict[str, Tensor]]] = [[] for _ in LINEARS]
    for (at, which), given in zip(places, inputs, strict=True):
        weights, biases = _matrices(layers[at], heads)[which]
        found[which].append(_linear(weights, biases, given, bits))
    return found


def _linears(model: Any, bits: int) -> dict[str, Tensor]:
    coarse = _coarse(model[0].auto_model.config) & (bits == 8)
    wanted, count, arrays = coarse.any(1), coarse.shape[2], {}
    places = torch.where(coarse, count - 1 + wanted.cumsum(1)[:, None], torch.arange(count))
    both = _rounded(model, torch.ones_like(wanted), 16), _rounded(model, wanted, 8)
    for name, own, fine, rough in zip(LINEARS, places.int(), *both, strict=True):
        for part in Linear._fields[:-1]:
            found = [matrix[part] for matrix in fine + rough if part in matrix]
            arrays[f"{name}.{part}"] = torch.stack(found) if found else own.new_empty(0, 1, 1, 1)
        arrays[f"{name}.places"] = own
    return arrays


def _places(base: Any) -> dict[str, Tensor]:
    positions = base.embeddings.position_embeddings.weight
    if base.config.model_type == "bert":
        first_type = base.embeddings.token_type_embeddings.weight[0]
        return {"positions": positions + first_type, "biases": torch.empty(0, 1)}
    reach = len(positions) + 3 * LANES  # a group also looks at some keys of other texts
    buckets = base.encoder.relative_position_bucket(-torch.arange(-reach, reach))
    biases = base.encoder.relative_attention_bias(buckets).T * math.log2(math.e)
    return {"positions": positions, "biases": biases}


def _arrays(model: Any, bits: int) -> dict[str, Tensor]:
    base, mean = model[0].auto_model, model[1].get_config_dict()["pooling_mode"] == "mean"
    embeddings, stack, heads = base.embeddings, base.encoder, base.config.num_attention_heads
    build = Build(heads, getattr(embeddings, "padding_idx", -1), mean, len(model) == 3)
    norms = _of_kind(embeddings, nn.LayerNorm) + _of_kind(stack, nn.LayerNorm)
    return {
        **_linears(model, bits),
        "norms": torch.stack([torch.stack([norm.weight, norm.bias], 1) for norm in norms]),
        "words": embeddings.word_embeddings.weight,
        **_places(base),
        "epsilon": torch.tensor([norms[0].eps]),
        "build": torch.tensor(build, dtype=torch.int32),
    }


@torch.no_grad()
def quantize(model: Any, bits: int, file: Path) -> None:
    """Write the weights in sixteen bits, and with eight `bits` some of them in those too."""
    with file.open("wb") as out:
        writer = ArrayWriter(out.write)
        for name, tensor in _arrays(model.eval(), bits).items():
            array = tensor.detach().numpy()
            writer.add(name, array.dtype.str, array)
        writer.finish()
