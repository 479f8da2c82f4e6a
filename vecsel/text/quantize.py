"""Turns a small BERT of sentence-transformers into the arrays that `layers` runs."""

import itertools
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg
import torch
from torch import Tensor, nn

from vecsel.simd.tiles import TILE_ROWS
from vecsel.store.arrays import ArrayWriter
from vecsel.text.layers import LINEARS, TURNED
from vecsel.text.samples import SAMPLE

# In all-mpnet-base-v2, with its 12, about one text in 400 turns a rounding into another vector.
_MOST_LAYERS = 6
_SAMPLE_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)  # of pieces of the sample
_SAMPLE_TEXTS = 24  # of each size
_SWAPPED = 0.6  # the largest share of a piece that is swapped for random tokens
_DAMPING = 0.05


def _of_kind(module: nn.Module, kind: type) -> list[Any]:
    return [child for child in module.modules() if isinstance(child, kind)]


def _is_runnable(model: Any) -> bool:
    """Only a mean over tokens evens their rounding out."""
    names = [type(module).__name__ for module in model]
    if names not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        return False
    config, pooling = model[0].auto_model.config, model[1].get_config_dict()
    if config.model_type != "bert" or config.num_hidden_layers > _MOST_LAYERS:
        return False
    width = config.hidden_size
    fits = not width % TURNED and not width // config.num_attention_heads % TILE_ROWS
    known = config.hidden_act == "gelu" and pooling["include_prompt"]
    return bool(fits and known and pooling["pooling_mode"] == "mean")


def _sample_inputs(model: Any, linears: list[nn.Linear]) -> list[Tensor]:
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
    for size in _SAMPLE_SIZES * _SAMPLE_TEXTS:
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


def _round_weights(weights: Tensor, inputs: Tensor) -> Tensor:
    """Round (inputs, outputs) weights, each row making up for the errors of those before (GPTQ)."""
    moments = inputs.T @ inputs
    moments += _DAMPING * moments.diag().mean() * torch.eye(len(moments))
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(moments))
    shares = torch.linalg.cholesky(inverse, upper=True)
    shares, weights = shares / shares.diag()[:, None], weights.contiguous()
    errors = torch.empty(TURNED, weights.shape[1])
    for start in range(0, len(weights), TURNED):
        stop = start + TURNED
        for row in range(start, stop):
            wanted = weights[row] - shares[start:row, row] @ errors[: row - start]
            weights[row] = wanted.round().clamp(-127, 127)
            errors[row - start] = wanted - weights[row]
        weights[stop:] -= shares[start:stop, stop:].T @ errors
    return weights


def _linear(weights: Tensor, biases: Tensor, inputs: Tensor) -> dict[str, Tensor]:
    """Centre the inputs, and even out their sizes with those of the weights that they meet."""
    mean, sizes, meets = inputs.mean(0), inputs.std(0), weights.square().mean(0).sqrt()
    gains = (meets.clamp(min=1e-3 * meets.mean()) / (sizes + 0.3 * sizes.mean())).sqrt()
    turned = _turned(weights / gains) / TURNED
    steps = turned.abs().amax(1).clamp(min=1e-20) / 127
    rounded = _round_weights(turned.T / steps, _turned((inputs - mean) * gains))
    tiles = (rounded + 128).to(torch.uint8).view(len(gains) // 4, 4, -1, TILE_ROWS)
    return {
        "weights": tiles.permute(2, 0, 3, 1).contiguous().view(torch.int32)[..., 0],
        "before": torch.stack([gains, -mean * gains], 1),
        "after": torch.stack([steps, biases + weights @ mean], 1),
    }


def _layer(linears: list[nn.Linear], inputs: list[Tensor], heads: int) -> list[dict[str, Tensor]]:
    query, key, value, *others = linears
    gain = math.log2(math.e) / math.sqrt(query.out_features // heads)
    weights = torch.cat([query.weight * gain, key.weight, value.weight])
    biases = torch.cat([query.bias * gain, key.bias, value.bias])
    parts = [(weights, biases), *((other.weight, other.bias) for other in others)]
    return [_linear(*part, given) for part, given in zip(parts, inputs, strict=True)]


def _arrays(model: Any) -> dict[str, Tensor]:
    base = model[0].auto_model
    embeddings, stack, heads = base.embeddings, base.encoder, base.config.num_attention_heads
    linears = [_of_kind(layer, nn.Linear) for layer in stack.layer]
    inputs = _sample_inputs(model, [linear for layer in linears for linear in layer[2:]])
    layers = [_layer(own, inputs[4 * at : 4 * at + 4], heads) for at, own in enumerate(linears)]
    norms = _of_kind(embeddings, nn.LayerNorm) + _of_kind(stack, nn.LayerNorm)
    positions = embeddings.position_embeddings.weight + embeddings.token_type_embeddings.weight[0]
    return {
        f"{name}.{part}": torch.stack([layer[place][part] for layer in layers])
        for place, name in enumerate(LINEARS)
        for part in layers[0][place]
    } | {
        "norms": torch.stack([torch.stack([norm.weight, norm.bias], 1) for norm in norms]),
        "words": embeddings.word_embeddings.weight,
        "positions": positions,
        "epsilon": torch.tensor([norms[0].eps]),
        "build": torch.tensor([heads, len(model) == 3], dtype=torch.int32),
    }


@torch.no_grad()
def quantize(model: Any, file: Path) -> bool:
    """Write a model's arrays, or return False if it is of another build."""
    if not _is_runnable(model.eval()):
        return False
    with file.open("wb") as out:
        writer = ArrayWriter(out.write)
        for name, tensor in _arrays(model).items():
            array = tensor.detach().numpy()
            writer.add(name, array.dtype.str, array)
        writer.finish()
    return True
