"""GLUE's metrics. One that is undefined, as for a constant prediction, is 0."""

import re
from collections.abc import Iterable, Iterator, Sequence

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


_ENTITY_TAG = re.compile(r"O|[BIMESLU]([-_].+)?")


def marks_entities(labels: Iterable[str]) -> bool:
    """As parts of speech do not."""
    return all(map(_ENTITY_TAG.fullmatch, labels))


def stray_tags(labels: Sequence[str]) -> list[str]:
    """Those that keep a set of entity tags from being one."""
    return [tag for tag in labels if not marks_entities([tag])] if any(tag[:2] == "B-" for tag in labels) else []


def tag_scores(sentences: Sequence[tuple[Sequence[str], Sequence[str]]], *, with_entities: bool) -> dict[str, float]:
    """Of each sentence's true and predicted tags."""
    agreed = [one == other for labels, predicted in sentences for one, other in zip(labels, predicted, strict=True)]
    scores = {"accuracy": sum(agreed) / len(agreed)}
    if not with_entities:
        return scores
    actual, found = (
        {(at, *one) for at, pair in enumerate(sentences) for one in entities(pair[side])} for side in (0, 1)
    )
    right = len(actual & found)
    precision, recall = right / max(len(found), 1), right / max(len(actual), 1)
    return {"f1": 2 * right / max(len(actual) + len(found), 1), "precision": precision, "recall": recall} | scores


def entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Each one's type, first word and end, in IOB1, IOB2, BIOES, BMES or BILOU. An I with no B begins one."""
    current, start = None, 0
    for at, tag in enumerate([*tags, "O"]):
        place, kind = tag[0], tag[2:]
        if current is not None and (place in "OBSU" or kind != current or tags[at - 1][0] in "ESLU"):
            yield current, start, at
            current = None
        if current is None and place != "O":
            current, start = kind, at
