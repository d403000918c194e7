"""Linear models of frozen features, fitted to convergence, so that a probe has no schedule to tune."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from scipy import optimize, special

from blankverse.evaluation.features import States, normalised

Features = Float[np.ndarray, "vectors features"]
Scores = Float[np.ndarray, "vectors outputs"]

_MOST_ITERATIONS = 200


def fit_linear(features: Features, targets: np.ndarray, outputs: int, l2: float) -> Callable[[Features], Scores]:
    """Logistic regression, or for one output ridge regression, on standardised features."""
    mean, spread = features.mean(0), features.std(0) + 1e-6
    x = (features - mean) / spread

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = _linear(flat, outputs)
        value, slope = _cost(x @ weights + bias, targets)
        return value + l2 / 2 * np.square(weights).sum(), np.vstack([x.T @ slope + l2 * weights, slope.sum(0)]).ravel()

    weights, bias = _linear(_minimum(loss, (x.shape[1] + 1) * outputs), outputs)
    return lambda features: (features - mean) / spread @ weights + bias


def fit_mix(states: States, targets: np.ndarray, outputs: int, l2: float) -> tuple[float, ...]:
    """ELMo's: a softmax over the layers, learned together with a linear model of their sum."""
    layers = np.ascontiguousarray(normalised(states).swapaxes(0, 1))
    layers -= layers.mean(1, keepdims=True)
    flattened = layers.reshape(len(layers), -1)

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        mix, (weights, bias) = special.softmax(flat[: len(layers)]), _linear(flat[len(layers) :], outputs)
        x = (mix.astype(np.float32) @ flattened).reshape(layers.shape[1:])
        value, slope = _cost(x @ weights + bias, targets)
        by_layer = flattened @ (slope @ weights.T).ravel()
        slopes = mix * (by_layer - mix @ by_layer), (x.T @ slope + l2 * weights).ravel(), slope.sum(0)
        return value + l2 / 2 * np.square(weights).sum(), np.concatenate(slopes)

    return tuple(special.softmax(_minimum(loss, len(layers) + (layers.shape[2] + 1) * outputs)[: len(layers)]).tolist())


def _linear(flat: np.ndarray, outputs: int) -> tuple[np.ndarray, np.ndarray]:
    both = flat.astype(np.float32).reshape(-1, outputs)
    return both[:-1], both[-1]


def _cost(scores: Scores, targets: np.ndarray) -> tuple[float, Scores]:
    """The mean loss, and its gradient."""
    if scores.shape[1] == 1:
        errors = scores - targets[:, None]
        return float(np.square(errors).mean(dtype=float)) / 2, errors / len(scores)
    log_chances, rows = special.log_softmax(scores, axis=1), np.arange(len(scores))
    slope = np.exp(log_chances)
    slope[rows, targets] -= 1
    return -float(log_chances[rows, targets].mean(dtype=float)), slope / len(scores)


def _minimum(loss: Callable[[np.ndarray], tuple[float, np.ndarray]], size: int) -> np.ndarray:
    def in_double(flat: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = loss(flat)
        return float(value), gradient.astype(float)

    options = {"maxiter": _MOST_ITERATIONS, "gtol": 1e-4}
    return optimize.minimize(in_double, np.zeros(size), jac=True, method="L-BFGS-B", options=options).x
