"""The layers of BERT or MPNet, with their products in eight or sixteen bits.

Texts are laid end to end, and a token is a lane: arrays are (groups of tokens, features, lanes).
No step mixes lanes but attention, which masks other texts out exactly. So a text's vector does not
depend on its batch, to the bit.

Attention's own products are in sixteen bits for any model.

A second thread may help with a run. It takes pieces of each product from a shared board, and is
waited for only while it holds one.
"""

import math
from typing import NamedTuple

import numpy as np

from vecsel.jit import inlined, kernel
from vecsel.records import Float, Floats, Int, Integers
from vecsel.simd.atomics import add_to, poll, set_to
from vecsel.simd.lanes import (
    LANES,
    ROUNDER,
    Lanes,
    load,
    magnitude,
    power_of_two,
    root,
    splat,
    store,
    store_shorts,
)
from vecsel.simd.tiles import (
    TILE_GROUPS,
    TILE_ROWS,
    multiply_bytes,
    multiply_first_pairs,
    multiply_pairs,
)
from vecsel.text.rounding import (
    TOKEN_LENGTH,
    gain_for_pairs,
    load_four,
    round_to_bytes,
    round_to_pairs,
    store_pairs,
    turn,
)

_GELU_REACH = 4.0  # beyond it, the normal distribution is taken as 0 or 1


def _fit(points: np.ndarray, values: np.ndarray, degree: int) -> tuple[np.float32, ...]:
    return tuple(np.polyfit(points, values, degree).astype(np.float32))


_NODES = np.cos(np.pi * (np.arange(64) + 0.5) / 64)
_EXP2 = _fit(_NODES / 2, 2 ** (_NODES / 2), 4)
_REACHES = _GELU_REACH * _NODES
_NORMAL = _fit(_REACHES**2, np.array([math.erf(x / 2**0.5) / 2 / x for x in _REACHES]), 8)


class Linear(NamedTuple):
    pairs: Integers  # (layers, outputs / 8, words, 8): their weights, two int16 to a word
    fours: Integers  # those of some layers again: four bytes to a word, with 128 for zero
    before: Floats  # (those of pairs and then of fours, inputs, 2): a gain and a shift
    after: Floats  # (the same, outputs, 2)
    places: Integers  # (grades of text, layers): which of those a layer runs with


class Build(NamedTuple):
    heads: int
    padding: int  # the token that takes no place, and the place before the first; -1 for BERT
    mean: int  # whether it pools all tokens, or takes the first
    unit: int  # whether it normalises


class Network(NamedTuple):
    linears: tuple[Linear, ...]  # as in LINEARS
    norms: Floats  # (1 + 2 * layers, d, 2): a gain and a shift
    words: Floats  # (vocabulary, d)
    positions: Floats  # (positions, d)
    biases: Floats  # (heads or none, distances): of a key's score, by how far its query follows it
    epsilon: float
    build: Build


# The first gives queries, keys and values, whose scores come out as powers of two.
LINEARS = ("attending", "mixing", "widening", "narrowing")
_ATTENDING, _MIXING, _WIDENING, _NARROWING = np.arange(4)
_PIECE = 4  # tiles that a worker takes at once
# On the board: whether the run has ended; the product; its pieces, the untaken and the unfinished.
_OVER, _TASK, _PIECES, _LEFT, _OPEN, BOARD = 0, 8, 12, 16, 17, 32


class Pack(NamedTuple):
    """Whole groups of tokens. A last text, of no meaning, fills them up."""

    ids: Integers
    texts: Floats  # the number of each token's text
    tokens: int  # before that last text
    grade: int  # of its texts: the higher, the more products run in eight bits
    board: Integers  # zeros at first; then the product in hand, and counts of its pieces


class Work(NamedTuple):
    hidden: Floats  # (groups, d, lanes)
    pairs: Floats  # (groups, d, lanes), of words: queries and then keys, two features to a word
    values: Floats  # (d, tokens / 2), of words: two tokens to a word
    head_steps: Floats  # (3 * heads, tokens): of the queries, the keys and the values
    chances: Floats  # (1, tokens, lanes): of each key, for a group's queries
    inner: Floats  # (3, inner features or 3d, lanes)
    turned: Floats  # the same for one group
    rounded: Floats  # (3, inner features / 2, lanes), of words
    steps: Floats  # (3, 2, lanes): a token's step, and what the weights' 128 adds to its sums
    tiles: Floats  # (workers, 3, 8, lanes)


@inlined
def _polynomial(terms: tuple[Float, ...], x: Lanes) -> Lanes:
    value = splat(terms[0])
    for term in terms[1:]:
        value = value * x + term
    return value


@inlined
def _gelu(x: Lanes) -> Lanes:
    near = min(max(x, -_GELU_REACH), _GELU_REACH)
    return x * (0.5 + near * _polynomial(_NORMAL, near * near))


@inlined
def _exp2(x: Lanes) -> Lanes:
    x = max(x, -127)
    whole = x + ROUNDER
    return power_of_two(whole) * _polynomial(_EXP2, x - (whole - ROUNDER))


@inlined
def _multiply(network: Network, pack: Pack, work: Work, piece: Int, sums: Floats) -> None:
    """Make some outputs of the product on the board. Mixing and narrowing add to their target."""
    which, place, start = pack.board[_TASK : _TASK + 3]
    linear, add, lanes = network.linears[which], which & 1, pack.tokens - start * LANES
    after, wide = linear.after[place], place < len(linear.pairs)
    groups = min(len(pack.ids) // LANES - start, TILE_GROUPS)
    target, rounded = work.hidden[start:] if add else work.inner, work.rounded[:groups]
    for tile in range(piece * _PIECE, (piece + 1) * _PIECE):
        if wide:
            multiply_first_pairs(linear.pairs[place, tile], rounded, sums, lanes)
        else:
            multiply_bytes(linear.fours[place - len(linear.pairs), tile], rounded, sums, lanes)
        for group in range(groups):
            step, excess = load(work.steps, (group, 0)), load(work.steps, (group, 1))
            for row in range(TILE_ROWS):
                j = tile * TILE_ROWS + row
                line = after[np.uint64(j)]
                value = (load(sums, (group, row)) - excess) * step * line[0] + line[1]
                if add:
                    value = value + load(target, (group, j))
                store(target, (group, j), _gelu(value) if which == _WIDENING else value)


@kernel
def take_pieces(network: Network, pack: Pack, work: Work, worker: Int, patience: Int) -> None:
    """Work on the board's products, until none has come for so many looks or the run is over."""
    idle = 0
    while idle <= patience and not poll(pack.board, _OVER):
        left = add_to(pack.board, _LEFT, -1) if poll(pack.board, _LEFT) > 0 else 0
        idle = 0 if left > 0 else idle + 1
        if left > 0:
            _multiply(network, pack, work, pack.board[_PIECES] - left, work.tiles[worker])
            add_to(pack.board, _OPEN, -1)


@inlined
def _project(network: Network, which: Int, layer: Int, start: Int, pack: Pack, work: Work) -> None:
    """Multiply up to three groups by one of a layer's four matrices, with whoever helps."""
    linear, board = network.linears[which], pack.board
    source = work.inner if which & 1 else work.hidden[start:]
    place = np.int64(linear.places[pack.grade, layer])
    before, wide = linear.before[place], place < len(linear.pairs)
    for group in range(min(len(pack.ids) // LANES - start, TILE_GROUPS)):
        turn(source[group], before, work.turned)
        rounding = work.turned[: len(before)], work.rounded[group], work.steps[group]
        round_to_pairs(*rounding) if wide else round_to_bytes(*rounding)
    for at, value in enumerate((which, place, start)):
        board[_TASK + at] = value
    board[_PIECES] = board[_OPEN] = pieces = linear.after.shape[1] // (TILE_ROWS * _PIECE)
    set_to(board, _LEFT, pieces)
    take_pieces(network, pack, work, np.int64(0), np.int64(0))
    while poll(board, _OPEN):
        pass


@inlined
def _normalize(groups: Floats, norm: Floats, epsilon: Float) -> None:
    for group in range(len(groups)):
        rows, mean, squares = groups[group], splat(0), splat(0)
        for j in range(0, len(rows), 4):
            a, b, c, d = load_four(rows, j, np.int64(1))
            mean = mean + ((a + b) + (c + d))
            squares = squares + ((a * a + b * b) + (c * c + d * d))
        mean = mean / len(rows)
        gain = 1 / root(max(squares / len(rows) - mean * mean, 0) + epsilon)
        for j in range(len(rows)):
            store(rows, j, (load(rows, j) - mean) * gain * norm[j, 0] + norm[j, 1])


@inlined
def _round_heads(source: Floats, group: Int, work: Work) -> None:
    """Keep a group's queries, keys and values in sixteen bits, with a step for each head."""
    width = len(work.values)
    size = 3 * width // len(work.head_steps)
    for part in range(len(work.head_steps)):
        low = part * size
        gain = gain_for_pairs(source[low : low + size])
        store(work.head_steps, (part, group * LANES), 1 / gain)
        if low < 2 * width:
            store_pairs(source[low : low + size], gain, work.pairs[group, low >> 1 :])
            continue
        for j in range(low, low + size):
            place = j - 2 * width, group * (LANES // 2)
            store_shorts(work.values, place, load(source, j) * gain + ROUNDER)


@inlined
def _keys_of(texts: Floats, group: Int) -> tuple[Int, Int]:
    """Return the run of whole tiles of keys that a group attends to."""
    first, stop = group * LANES, (group + 1) * LANES
    while first > 0 and texts[first - 1] == texts[group * LANES]:
        first -= TILE_ROWS
    while stop < len(texts) and texts[stop] == texts[group * LANES + LANES - 1]:
        stop += TILE_ROWS
    return first, stop


@inlined
def _score_keys(
    network: Network, pack: Pack, group: Int, head: Int, keys: tuple[Int, Int], work: Work
) -> Lanes:
    """Write each key's score for a group's queries, and return the highest."""
    (first, stop), half, chances = keys, len(work.values) // 2, work.chances[0]
    words, start = half // network.build.heads, group * LANES
    low, key_steps = head * words, work.head_steps[network.build.heads + head]
    own, step = load(pack.texts, start), load(work.head_steps, (head, start))
    queries, most = work.pairs[group : group + 1, low:], splat(-1e30)
    for key in range(first, stop, TILE_ROWS):
        tile = work.pairs[key >> 4, half + low : half + low + words, key & 15 :]
        multiply_pairs(tile, queries, work.chances[:, key - first :])
    for key in range(np.uint64(first), np.uint64(stop)):
        place = np.int64(key) - first
        score = load(chances, place) * (step * key_steps[key])
        score = score - magnitude(own - pack.texts[key]) * 1e30
        if len(network.biases):
            distance = network.biases.shape[1] // 2 + start - np.int64(key)
            score = score + load(network.biases, (head, distance))
        store(chances, place, score)
        most = max(most, score)
    return most


@inlined
def _attend(network: Network, pack: Pack, group: Int, work: Work, out: Floats) -> None:
    keys = first, stop = _keys_of(pack.texts, group)
    heads = network.build.heads
    chances, size = work.chances[0, : stop - first], len(work.values) // heads
    for head in range(heads):
        most = _score_keys(network, pack, group, head, keys, work)
        steps, whole, weight = work.head_steps[2 * heads + head, first:], splat(0), splat(0)
        for key in range(len(chances)):
            chance = _exp2(load(chances, key) - most)
            store(chances, key, chance * steps[key])
            whole, weight = whole + chance, weight + chance * steps[key]
        store_pairs(chances, TOKEN_LENGTH / weight, chances)
        gain = weight / (whole * TOKEN_LENGTH)
        for low in range(head * size, (head + 1) * size, TILE_ROWS):
            multiply_pairs(work.values[low:, first >> 1 : stop >> 1].T, work.chances, work.tiles[0])
            for row in range(TILE_ROWS):
                store(out, low + row, load(work.tiles, (0, 0, row)) * gain)


@inlined
def _run_layer(network: Network, layer: Int, pack: Pack, hidden: Floats, work: Work) -> None:
    for start in range(0, len(hidden), TILE_GROUPS):
        _project(network, _ATTENDING, layer, start, pack, work)
        for group in range(min(len(hidden) - start, TILE_GROUPS)):
            _round_heads(work.inner[group], start + group, work)
    for start in range(0, len(hidden), TILE_GROUPS):
        block = hidden[start : start + TILE_GROUPS]
        for group in range(len(block)):
            _attend(network, pack, start + group, work, work.inner[group])
        for which in range(_MIXING, _NARROWING + 1):
            _project(network, which, layer, start, pack, work)
            if which & 1:
                _normalize(block, network.norms[2 * layer + 1 + which // 2], network.epsilon)


@inlined
def _is_first(pack: Pack, token: Int) -> bool:
    return bool(token == 0 or pack.texts[token] != pack.texts[token - 1])


@inlined
def _embed(network: Network, pack: Pack, hidden: Floats) -> None:
    place = padding = network.build.padding
    for token, id in enumerate(pack.ids):
        counted = id != padding
        place = (padding if _is_first(pack, token) else place) + counted
        word, position = network.words[id], network.positions[place if counted else id]
        for j in range(len(word)):
            hidden[token >> 4, j, token & 15] = word[j] + position[j]
    _normalize(hidden, network.norms[0], network.epsilon)


@kernel
def run_network(network: Network, pack: Pack, work: Work, vectors: Floats) -> None:
    """Add the last vector of each token that is pooled to the row of its text."""
    hidden = work.hidden[: len(pack.ids) // LANES]
    _embed(network, pack, hidden)
    for layer in range(len(network.norms) // 2):
        _run_layer(network, layer, pack, hidden, work)
    set_to(pack.board, _OVER, 1)
    for token in range(pack.tokens):
        if network.build.mean or _is_first(pack, token):
            vector = vectors[np.int64(pack.texts[token])]
            for j in range(len(vector)):
                vector[j] += hidden[token >> 4, j, token & 15]
