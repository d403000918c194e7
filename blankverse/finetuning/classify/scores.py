"""GLUE's metrics. One that is undefined, as for a constant prediction, is 0."""

import numpy as np
from jaxtyping import Float, Int

Classes = Int[np.ndarray, " examples"]
Numbers = Float[np.ndarray, " examples"]


def class_scores(labels: Classes, predictions: Classes, *, classes: int) -> dict[str, float]:
    """With two classes, `f1` is that of the second."""
    right, actual, guessed = (
        np.bincount(values, minlength=classes).astype(float)
        for values in (labels[labels == predictions], labels, predictions)
    )
    total, f1 = len(labels), 2 * right / np.maximum(actual + guessed, 1)
    spread = np.sqrt((total**2 - guessed @ guessed) * (total**2 - actual @ actual))
    scores = {
        "accuracy": right.sum() / total,
        **({"f1": f1[1]} if classes == 2 else {}),
        "macro_f1": f1[actual + guessed > 0].mean(),
        "matthews": (right.sum() * total - actual @ guessed) / spread if spread else 0,
    }
    return {name: float(value) for name, value in scores.items()}


def number_scores(labels: Numbers, predictions: Numbers) -> dict[str, float]:
    return {
        "pearson": _correlation(labels, predictions),
        "spearman": _correlation(_ranks(labels), _ranks(predictions)),
        "squared_error": float(np.mean((labels - predictions) ** 2)),
    }


def _correlation(one: Numbers, other: Numbers) -> float:
    return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) and np.ptp(other) else 0.0


def _ranks(values: Numbers) -> Numbers:
    """Equal values share the mean of theirs."""
    _, own, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[own]
