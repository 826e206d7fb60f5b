"""A supervised label model, which learns from the clean rows how to weight each label source."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize, sparse, special
from torch import Tensor

_PROBABILITY_OFFSET = 0.02
_MEAN_WEIGHT = 1.5
_MEAN_WEIGHT_DEVIATION = 1.0
_WEIGHT_DEVIATION = 1.0
_CONFUSION_DEVIATION = 0.5
_BIAS_DEVIATION = 0.5
_MAX_CONFUSION_PARAMETERS = 2**19
_CHUNK_ROWS = 2**14


@dataclass(frozen=True)
class LabelModel:
    """A multinomial logistic regression of the true class on the outputs of s sources.

    The logit of class c is bias[c] + Σₛ weights[s]·φ[s, c] + Σₛ Σᵥ φ[s, v]·confusion[s, v, c].
    φ[s] is one-hot for a vote, and 0 for an abstention. For probabilities p it is
    log(1 + 50p)/log(51), which equals the vote's φ if p is one-hot.

    Attributes:
        weights: [s] the logit that each source's vote adds to its class.
        confusion: [s·k, k] the logit that each vote adds to every class; None if there would be
            over 2¹⁹ of them.
        bias: [k] the logits of a row without votes.

    Examples:
        >>> labels = torch.arange(40) % 2
        >>> votes = torch.stack([labels, torch.arange(40) // 20], 1)  # the second is uninformative
        >>> model = LabelModel.fit(votes, labels, 2)
        >>> model.compute_logits(torch.tensor([[0, 1], [1, 0]])).argmax(1).tolist()
        [0, 1]
    """

    weights: NDArray
    confusion: NDArray | None
    bias: NDArray

    @classmethod
    def fit(cls, outputs: Tensor, labels: Tensor, class_count: int) -> LabelModel:
        """Compute the maximum a posteriori parameters under Gaussian priors.

        The weights have a common fitted mean, and the other parameters have the mean 0. The model
        therefore tends to majority vote as the number of rows tends to 0, and a source that votes
        on none of these rows gets the mean weight.

        Args:
            outputs: [n, s] votes with −1 for an abstention, or [n, s, k] probabilities with NaN.
            labels: [n] true class indices.
            class_count: k.

        Returns:
            The fitted model.
        """
        source_count, k = outputs.shape[1], class_count
        features, targets = _encode_outputs(outputs, k), np.eye(k)[labels.numpy()]
        has_confusion = source_count * k * k <= _MAX_CONFUSION_PARAMETERS
        boundaries = np.cumsum([1, source_count, k, has_confusion * source_count * k * k])

        def build_model(parameters: NDArray) -> LabelModel:
            """Convert parameters with a standard normal prior to a model."""
            mean, weights, bias, confusion = np.split(parameters, boundaries[:-1])
            return cls(
                _MEAN_WEIGHT + _MEAN_WEIGHT_DEVIATION * mean + _WEIGHT_DEVIATION * weights,
                _CONFUSION_DEVIATION * confusion.reshape(-1, k) if has_confusion else None,
                _BIAS_DEVIATION * bias,
            )

        def compute_loss_and_gradient(parameters: NDArray) -> tuple[float, NDArray]:
            logits = build_model(parameters)._apply(features)
            log_probabilities = special.log_softmax(logits, axis=1)
            residuals = np.exp(log_probabilities) - targets
            products = features.data * residuals[features.row, features.col % k]
            weight_gradient = np.bincount(features.col // k, products, source_count)
            gradients = [
                [_MEAN_WEIGHT_DEVIATION * weight_gradient.sum()],
                _WEIGHT_DEVIATION * weight_gradient,
                _BIAS_DEVIATION * residuals.sum(0),
                _CONFUSION_DEVIATION * (features.T @ residuals).ravel() if has_confusion else [],
            ]
            loss = np.square(parameters).sum() / 2 - (targets * log_probabilities).sum()
            return loss, parameters + np.concatenate(gradients)

        start = np.zeros(boundaries[-1])
        solution = optimize.minimize(compute_loss_and_gradient, start, jac=True, method="L-BFGS-B")
        return build_model(solution.x)

    def compute_logits(self, outputs: Tensor) -> Tensor:
        """Compute the [n, k] float32 logits of [n, s] votes or [n, s, k] probabilities."""
        chunks = (_encode_outputs(chunk, len(self.bias)) for chunk in outputs.split(_CHUNK_ROWS))
        return torch.cat([torch.from_numpy(self._apply(chunk)).float() for chunk in chunks])

    def _apply(self, features: sparse.coo_array) -> NDArray:
        k = len(self.bias)
        values = features.data * self.weights[features.col // k]
        sums = np.bincount(features.row * k + features.col % k, values, features.shape[0] * k)
        logits = sums.reshape(-1, k) + self.bias
        return logits if self.confusion is None else logits + features @ self.confusion


def _encode_outputs(outputs: Tensor, class_count: int) -> sparse.coo_array:
    """Return φ as a sparse [n, s·k] matrix."""
    if outputs.is_floating_point():
        values = (outputs.nan_to_num().flatten(1).double() / _PROBABILITY_OFFSET).log1p()
        return sparse.coo_array(values.numpy() / math.log1p(1 / _PROBABILITY_OFFSET))
    rows, sources = np.nonzero(outputs.numpy() >= 0)
    columns = sources * class_count + outputs.numpy()[rows, sources]
    shape = (len(outputs), outputs.shape[1] * class_count)
    return sparse.coo_array((np.ones(len(rows)), (rows, columns)), shape)
