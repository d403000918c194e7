"""Entity F1 as CoNLL's shared tasks count it: an entity is right only if its type and both of its ends are."""

import re
from collections.abc import Iterable, Iterator, Sequence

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
