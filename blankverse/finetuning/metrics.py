"""The metrics of GLUE, CoNLL and SQuAD. A metric that is undefined, as for a constant prediction, is 0."""

import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int

Classes = Int[np.ndarray, " examples"]
Numbers = Float[np.ndarray, " examples"]

_ENTITY_TAG = re.compile(r"O|[BIMESLU]([-_].+)?")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def score_classes(labels: Classes, predictions: Classes, *, num_classes: int) -> dict[str, float]:
    """Return accuracy, macro F1 and Matthews correlation. With two classes, also the `f1` of the second."""
    correct, actual, predicted = (
        np.bincount(values, minlength=num_classes).astype(float)
        for values in (labels[labels == predictions], labels, predictions)
    )
    total = len(labels)
    f1 = 2 * correct / np.maximum(actual + predicted, 1)
    spread = np.sqrt((total**2 - predicted @ predicted) * (total**2 - actual @ actual))
    metrics = {
        "accuracy": correct.sum() / total,
        **({"f1": f1[1]} if num_classes == 2 else {}),
        "macro_f1": f1[actual + predicted > 0].mean(),
        "matthews": (correct.sum() * total - actual @ predicted) / spread if spread else 0,
    }
    return {name: float(value) for name, value in metrics.items()}


def score_regression(labels: Numbers, predictions: Numbers) -> dict[str, float]:
    from scipy import stats  # Slow to import, and checking a config imports this module.

    is_defined = np.ptp(labels) and np.ptp(predictions)
    return {
        "pearson": float(stats.pearsonr(labels, predictions).statistic) if is_defined else 0.0,
        "spearman": float(stats.spearmanr(labels, predictions).statistic) if is_defined else 0.0,
        "squared_error": float(np.mean((labels - predictions) ** 2)),
    }


def are_entity_tags(tags: Iterable[str]) -> bool:
    """Return whether the tags mark entities in a scheme such as IOB, unlike part-of-speech tags."""
    return all(map(_ENTITY_TAG.fullmatch, tags))


def score_tags(sentences: Sequence[tuple[Sequence[str], Sequence[str]]], *, with_entities: bool) -> dict[str, float]:
    """Score each sentence's true and predicted tags. An entity is correct only if its type and both its ends are."""
    matches = [label == tag for labels, tags in sentences for label, tag in zip(labels, tags, strict=True)]
    accuracy = sum(matches) / len(matches)
    if not with_entities:
        return {"accuracy": accuracy}
    actual, predicted = (
        {(index, *entity) for index, tags in enumerate(side) for entity in _find_entities(tags)}
        for side in zip(*sentences, strict=True)
    )
    correct = len(actual & predicted)
    return {
        "f1": 2 * correct / max(len(actual) + len(predicted), 1),
        "precision": correct / max(len(predicted), 1),
        "recall": correct / max(len(actual), 1),
        "accuracy": accuracy,
    }


def _find_entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Yield each entity's type, start and end, in IOB1, IOB2, BIOES, BMES or BILOU. An I with no B starts one."""
    current, start = None, 0
    for index, tag in enumerate([*tags, "O"]):
        prefix, kind = tag[0], tag[2:]
        if current is not None and (prefix in "OBSU" or kind != current or tags[index - 1][0] in "ESLU"):
            yield current, start, index
            current = None
        if current is None and prefix != "O":
            current, start = kind, index


def score_answers(pairs: Sequence[tuple[Sequence[str], str]]) -> dict[str, float]:
    """Score each question's true answers and prediction. With no true answer, only an empty prediction is correct."""
    exact = f1 = 0.0
    for answers, prediction in pairs:
        references = [words for words in map(_normalize_answer, answers) if words] or [[]]
        predicted = _normalize_answer(prediction)
        exact += predicted in references
        f1 += max(compute_word_f1(reference, predicted) for reference in references)
    return {"f1": f1 / len(pairs), "exact_match": exact / len(pairs)}


def compute_word_f1(reference: Sequence[str], predicted: Sequence[str]) -> float:
    shared = (Counter(reference) & Counter(predicted)).total()
    return 2 * shared / (len(reference) + len(predicted)) if reference or predicted else 1.0


def _normalize_answer(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()
