"""Labeled files that a tiny model can learn: the label depends on whether, and where, a text says "class"."""

import json
import random

FILLERS = ["the", "of", "is", "in", "to", "and"]


def example(task, rng):
    words, has_key = rng.choices(FILLERS, k=rng.randint(2, 6)), rng.random() < 0.5
    words.insert(at := rng.randrange(len(words)), "class" if has_key else "name")
    text = " ".join(words)
    return {
        "classify": {"sentence1": "of", "sentence2": text, "label": ["no", "yes"][has_key]},
        "regress": {"text": text, "score": float(has_key)},
        "tag": {
            "tokens": words,
            "tags": ["B-KEY" if has_key and column == at else "O" for column in range(len(words))],
        },
        "qa": {"question": "is", "context": text, "answers": [{"text": "class"}] if has_key else []},
        "text2text": {"source": text, "target": ["of the", "is"][has_key]},
    }[task]


def write_task(folder, task, sizes=(240, 40)):
    folder.mkdir(exist_ok=True)
    rng, paths = random.Random(0), (folder / "train.jsonl", folder / "dev.jsonl")
    for path, size in zip(paths, sizes, strict=True):
        path.write_text("".join(json.dumps(example(task, rng)) + "\n" for _ in range(size)))
    return paths


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
