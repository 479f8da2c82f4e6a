"""The paper's baselines: fixed VLAD and Fisher vectors, and the first of their two layers."""

import warnings

import torch
from torch import Tensor, nn
from torch.nn import functional

from vecsel.classify.network import Pack, residual_sums

_HIDDEN = 256


class _Fixed(nn.Module):
    """The second layer is that of the prototypes, as for NetVLAD."""

    weigh = None
    width = _HIDDEN

    def __init__(self, clusters: int, width: int, orders: int) -> None:
        super().__init__()
        self.centres = nn.Buffer(torch.zeros(clusters, width))
        self.hidden = nn.Linear(orders * clusters * width, _HIDDEN, bias=False)

    def start(self, centres: Tensor, sample: Tensor) -> None:
        self.centres.copy_(centres)

    def finish(self, sums: Tensor) -> Tensor:
        rooted = functional.normalize((sums.sign() * sums.abs().sqrt()).flatten(1))
        return functional.normalize(self.hidden(rooted).relu())


class VLAD(_Fixed):
    def __init__(self, clusters: int, width: int) -> None:
        super().__init__(clusters, width, 1)

    def sums(self, pack: Pack) -> Tensor:
        nearest = (2 * pack.words @ self.centres.T - self.centres.square().sum(1)).argmax(1)
        shares = functional.one_hot(nearest, len(self.centres)).float()
        return residual_sums(pack, shares, shares, self.centres)


class Fisher(_Fixed):
    """The gradients of a diagonal Gaussian mixture's likelihood, by its means and deviations."""

    def __init__(self, clusters: int, width: int) -> None:
        super().__init__(clusters, width, 2)
        self.variances = nn.Buffer(torch.ones(clusters, width))
        self.priors = nn.Buffer(torch.ones(clusters))

    def start(self, centres: Tensor, sample: Tensor) -> None:
        from sklearn.mixture import GaussianMixture

        mixture = GaussianMixture(
            len(centres),
            covariance_type="diag",
            reg_covar=0.05 * float(sample.var()) + 1e-6,  # a frequent word must not get a spike
            max_iter=20,
            init_params="random_from_data",
            means_init=centres.numpy(),
            precisions_init=torch.ones_like(centres).numpy() / (float(sample.var()) + 1e-6),
            random_state=0,
        )
        with warnings.catch_warnings(action="ignore"):  # that it has not converged
            mixture.fit(sample.numpy())
        self.centres.copy_(torch.from_numpy(mixture.means_))
        self.variances.copy_(torch.from_numpy(mixture.covariances_))
        self.priors.copy_(torch.from_numpy(mixture.weights_).clamp(min=1e-8))

    def sums(self, pack: Pack) -> Tensor:
        means, variances, squares = self.centres, self.variances, pack.words.square()
        constants = self.priors.log() - (variances.log() + means.square() / variances).sum(1) / 2
        logits = pack.words @ (means / variances).T - squares @ (0.5 / variances).T + constants
        shares = logits.softmax(1)
        first = residual_sums(pack, shares, shares, means)
        # The sum of (x - mean)² - variance, from the sums of x² and of x - mean.
        second = residual_sums(pack._replace(words=squares), shares, shares, means**2 + variances)
        second -= 2 * means * first
        gradients = torch.cat([first / variances.sqrt(), second / (2**0.5 * variances)], 2)
        return gradients / self.priors.sqrt()[:, None]
