"""The network against plain NumPy loops, written from the paper's equations."""

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import norm

from vecsel.classify import model, network
from vecsel.classify.baselines import VLAD, Fisher
from vecsel.classify.model import Network, Shape
from vecsel.classify.network import NetVLAD, TermWeights, balanced_loss, pack

WIDTH, CLUSTERS = 6, 3


def documents(seed, lengths=(7, 1, 2, 30)):
    random = np.random.default_rng(seed)
    return [random.normal(size=(length, WIDTH)).astype(np.float16) for length in lengths]


def randomized(module, seed):
    torch.manual_seed(seed)
    for name, values in module.state_dict().items():
        if values.is_floating_point():
            positive = any(word in name for word in ("var", "priors"))
            values.copy_(
                torch.rand(values.shape) + 0.5 if positive else torch.randn(values.shape) / 2
            )
    return module


def numbers(module):
    return {name: values.double().numpy() for name, values in module.state_dict().items()}


def table_2(module, texts):
    """Each text's weights. In training, the batch norm's statistics are those of all the words."""
    own, scores = numbers(module), []
    for words in texts:
        scores.append([])
        for place in range(len(words)):
            hidden = []
            for number, (size, channels) in enumerate([(1, 128), (3, 64), (5, 32)]):
                kernel = own[f"convolutions.{number}.weight"].reshape(channels, WIDTH, size)
                total = own[f"convolutions.{number}.bias"].copy()
                for tap in range(size):
                    if 0 <= (other := place + tap - size // 2) < len(words):
                        total += kernel[:, :, tap] @ words[other].astype(float)
                hidden += list(total)
            hidden = (np.array(hidden) - np.mean(hidden)) / np.sqrt(np.var(hidden) + 1e-5)
            hidden = np.maximum(hidden * own["layer_norm.weight"] + own["layer_norm.bias"], 0)
            scores[-1].append((own["output.weight"] @ hidden + own["output.bias"])[0])
    mean, variance = own["batch_norm.running_mean"], own["batch_norm.running_var"]
    if module.training:
        mean, variance = np.concatenate(scores).mean(), np.concatenate(scores).var()
    scale = own["batch_norm.weight"] / np.sqrt(variance + 1e-5)
    return [
        (np.tanh((np.array(one) - mean) * scale + own["batch_norm.bias"]) + 1) / 2 for one in scores
    ]


def equation_1(module, words, weights, kind):
    own, sums = numbers(module), np.zeros((CLUSTERS, WIDTH))
    for word, weight in zip(words.astype(float), weights, strict=True):
        seen = weight * word if kind == "vector" else word
        powers = np.exp(own["assignment"] @ seen)
        for k in range(CLUSTERS):
            term = powers[k] / powers.sum() * (seen - own["centres"][k])
            sums[k] += weight * term if kind == "term" else term
    return sums


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_term_weights_follow_table_2(seed, training):
    module, texts = randomized(TermWeights(WIDTH), seed).train(training), documents(seed)
    expected, packed = np.concatenate(table_2(module, texts)), pack(texts)
    weights = module(packed).detach()
    np.testing.assert_allclose(weights[packed.real, 0], expected, atol=1e-4)
    assert weights.sum() == pytest.approx(expected.sum(), abs=1e-3)  # so the gaps have none
    assert expected.std() > 0.01


def test_half_precision_moves_the_weights_little():
    module, packed = randomized(TermWeights(WIDTH), 0), pack(documents(0))
    exact = module(packed).detach()
    module.half_precision = True
    np.testing.assert_allclose(module(packed).detach(), exact, atol=0.03)


def test_half_precision_moves_the_sums_and_their_gradients_little():
    module, packed = randomized(NetVLAD(CLUSTERS, WIDTH, "term", True), 0), pack(documents(0))
    found = []
    for module.weigh.half_precision in (False, True):
        vectors = module.finish(module.sums(packed))
        (slope,) = torch.autograd.grad(vectors[:, 0].sum(), module.assignment)
        found.append(torch.cat([vectors.detach().ravel(), slope.ravel() / slope.norm()]))
    assert 0 < (found[0] - found[1]).abs().max() < 0.05


@pytest.mark.parametrize("unit_clusters", [False, True])
@pytest.mark.parametrize("kind", ["term", "vector", "none"])
def test_netvlad_follows_equations_1_and_2(kind, unit_clusters):
    module = randomized(NetVLAD(CLUSTERS, WIDTH, kind, unit_clusters), 1).eval()
    texts = documents(1)
    weights = table_2(module.weigh, texts) if module.weigh else [np.ones(len(one)) for one in texts]
    vectors = module.finish(module.sums(pack(texts))).detach()
    for words, own, vector in zip(texts, weights, vectors, strict=True):
        sums = equation_1(module, words, own, kind)
        if unit_clusters:
            sums /= np.linalg.norm(sums, axis=1, keepdims=True) + 1
        np.testing.assert_allclose(vector, sums.ravel() / np.linalg.norm(sums), atol=1e-4)


def test_netvlad_starts_with_each_word_in_its_own_cluster():
    centres = 4 * torch.eye(CLUSTERS, WIDTH)
    sample = centres.repeat(50, 1) + torch.randn(150, WIDTH, generator=torch.manual_seed(0)) / 4
    module = NetVLAD(CLUSTERS, WIDTH, "none", False)
    module.start(centres, sample)
    assert torch.equal(module.centres, centres)
    assert (sample @ module.assignment.T).argmax(1).tolist() == [0, 1, 2] * 50


@pytest.mark.parametrize("labels", [[0, 0, 0, 1, 3], [2, 1, 0, 3, 3], [1] * 5])
def test_the_loss_follows_equations_3_and_4(labels):
    logits, total = np.random.default_rng(0).normal(size=(5, 4)), 0
    for label in range(4):
        alpha = 1 - labels.count(label) / len(labels)
        for row, own in zip(logits, labels, strict=True):
            total -= alpha * (own == label) * np.log(np.exp(row[label]) / np.exp(row).sum())
    assert balanced_loss(torch.tensor(logits), torch.tensor(labels)) == pytest.approx(total / 5)


def test_vlad_sums_residuals_from_the_nearest_centre():
    module, texts = randomized(VLAD(CLUSTERS, WIDTH), 2), documents(2)
    own, sums = numbers(module), module.sums(pack(texts))
    for words, vector in zip(texts, module.finish(sums).detach(), strict=True):
        expected = np.zeros((CLUSTERS, WIDTH))
        for word in words.astype(float):
            nearest = np.linalg.norm(own["centres"] - word, axis=1).argmin()
            expected[nearest] += word - own["centres"][nearest]
        hidden = np.maximum(
            own["hidden.weight"] @ (np.sign(expected) * abs(expected) ** 0.5).ravel(), 0
        )
        np.testing.assert_allclose(vector, hidden / np.linalg.norm(hidden), atol=1e-4)


def test_fisher_vectors_are_the_mixtures_gradients():
    module, texts = randomized(Fisher(CLUSTERS, WIDTH), 3), documents(3)
    own = numbers(module)
    for words, sums in zip(texts, module.sums(pack(texts)), strict=True):
        expected, deviations = np.zeros((CLUSTERS, 2 * WIDTH)), np.sqrt(own["variances"])
        for word in words.astype(float):
            shares = softmax(
                np.log(own["priors"]) + norm.logpdf(word, own["centres"], deviations).sum(1)
            )
            for k, gap in enumerate((word - own["centres"]) / deviations):
                expected[k] += (
                    shares[k] * np.r_[gap, (gap**2 - 1) / 2**0.5] / own["priors"][k] ** 0.5
                )
        np.testing.assert_allclose(sums, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("aggregator", "kind"),
    [
        ("netvlad", "term"),
        ("netvlad", "vector"),
        ("netvlad", "none"),
        ("vlad", "none"),
        ("fisher", "none"),
    ],
)
def test_padding_and_batch_mates_change_nothing(aggregator, kind, monkeypatch):
    module = randomized(Network(Shape(aggregator, CLUSTERS, WIDTH, kind, True)), 4)
    texts = documents(4, (5, 0, 300, 1, 2, 40))
    alone = torch.cat([module.eval().encode([words]) for words in texts])
    np.testing.assert_allclose(module.encode(texts), alone, atol=1e-4)
    np.testing.assert_allclose(module.encode(texts[::-1]).flip(0), alone, atol=1e-4)
    assert not alone[1].any()

    def gradients():
        vectors = module.train()(texts)
        return [
            vectors.detach(),
            *torch.autograd.grad(vectors[:, 0].sum(), list(module.parameters())),
        ]

    usual = gradients()
    monkeypatch.setattr(network, "_GAP", 9)
    monkeypatch.setattr(network, "_ROUND", 1000)
    for padded, expected in zip(gradients(), usual, strict=True):
        np.testing.assert_allclose(padded, expected, atol=1e-4)


def test_a_long_document_is_the_sum_of_its_pieces(monkeypatch):
    module = randomized(Network(Shape("netvlad", CLUSTERS, WIDTH, "none", True)), 5).eval()
    texts = documents(5, (3, 250, 4))
    whole = module.encode(texts)
    monkeypatch.setattr(model, "_PACK_WORDS", 100)
    np.testing.assert_allclose(module.encode(texts), whole, atol=1e-5)
