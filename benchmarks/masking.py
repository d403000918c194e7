"""Time word masking and permutation against transformers' collators, on one core.

    python benchmarks/masking.py [FILES ...] [--pairs 5]

Both sides start from rows that are already in memory. Ours is also timed as the whole loader, from a store on disk.
"""

import argparse
import functools
import itertools
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from input_pipeline import LENGTH, ROWS, VOCABULARY, loader_of, tokens_a_second, write_corpus
from measuring import describe_machine, run, spread

OURS = {
    "whole words": ("whole-word", ["objective.masking=word"]),
    "n-grams": ("whole-word", ["objective.masking=ngram"]),
    "spans": ("whole-word", ["objective.masking=span"]),
    "XLNet": ("permutation", ["objective.name=plm", "model.preset=xlnet"]),
    "full sentences": (None, ["objective.format=full-sentences"]),
    "next-sentence pairs": (None, ["objective.name=nsp"]),
    "UL2": (None, ["objective.name=ul2", "model.preset=t5"]),
}


def ours(store: Path, settings: list[str]) -> tuple[Callable[[], int], Callable[[], int]]:
    """Return functions that build a batch from memory and from the store. Each returns its input token count."""
    import numpy as np

    import blankverse
    from blankverse.data_pipeline.batches import finish_batch
    from blankverse.objectives.registry import Objective
    from blankverse.trainer.inputs import open_inputs

    config = blankverse.load_config("bench-mlm", [f"data.files={store}", *settings])
    inputs = open_inputs(Objective.of(config), None)
    rows = inputs.loader.train_rows[""].read(np.arange(ROWS), np.arange(ROWS), 0)
    from_store = loader_of("bench-mlm", store, *settings)
    return lambda: int((finish_batch(inputs.host, rows).arrays["segments"] > 0).sum()), from_store


def collators(folder: Path) -> dict[str, Callable[[], int]]:
    """Return a function for each collator, using its fastest input form."""
    import numpy as np
    import torch
    import transformers

    torch.set_num_threads(1)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder / "tokenizer")
    with (folder / "corpus.jsonl").open(encoding="utf-8") as lines:
        texts = ["".join(itertools.islice(lines, 4)) * 4 for _ in range(ROWS)]
    options = {"return_offsets_mapping": True, "return_special_tokens_mask": True, "return_attention_mask": False}
    encoded = tokenizer(texts, truncation=True, max_length=LENGTH, padding="max_length", **options)
    as_lists = [{name: encoded[name][row] for name in encoded if name != "token_type_ids"} for row in range(ROWS)]
    as_arrays = [{name: np.array(values) for name, values in row.items()} for row in as_lists]

    def fastest(make: Callable[[str], Callable[..., dict]], rows: int) -> Callable[[], int]:
        def collate(collator: Callable[..., dict], form: list[dict]) -> int:
            return len(collator(form[:rows])["input_ids"]) * LENGTH

        forms = itertools.product(map(make, ("np", "pt")), (as_lists, as_arrays))
        return max((functools.partial(collate, *form) for form in forms), key=tokens_a_second)

    masked, permuted = (
        transformers.DataCollatorForLanguageModeling,
        transformers.DataCollatorForPermutationLanguageModeling,
    )
    return {
        "whole-word": fastest(lambda kind: masked(tokenizer, whole_word_mask=True, return_tensors=kind), ROWS),
        # It builds two square arrays per row, and slows down once they exceed the CPU cache.
        "permutation": fastest(lambda kind: permuted(tokenizer, return_tensors=kind), 16),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--pairs", type=int, default=5)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(describe_machine(("numpy", "tensorstore", "transformers")), "on one core\n", sep="; ")
    with tempfile.TemporaryDirectory() as scratch:
        folder, corpus, tokenizer = Path(scratch), f"{scratch}/corpus.jsonl", f"{scratch}/tokenizer"
        write_corpus(Path(corpus), arguments.files, 10**7, 4000)
        training = ["--vocab-size", str(VOCABULARY), "--kind", "wordpiece", "--out", tokenizer]
        run("-m", "blankverse", "tokenizer", "train", corpus, *training)
        run("-m", "blankverse", "prepare", corpus, "--tokenizer", tokenizer, "--out", f"{scratch}/store")
        sides = collators(folder)
        for name, (_, settings) in OURS.items():
            sides[name], sides[f"{name}, read"] = ours(folder / "store", settings)
        trials = [{name: tokens_a_second(work) / 1e6 for name, work in sides.items()} for _ in range(arguments.pairs)]

    def median(name: str) -> str:
        return f"{statistics.median(trial[name] for trial in trials):.2f}"

    print("Millions of tokens a second:\n\n| | From memory | From the store | Collator | Speed | From the store |")
    print("|---|---|---|---|---|---|")
    for name, (peer, _) in OURS.items():
        both = (name, f"{name}, read")
        ratios = (spread([one[side] / one[peer] for one in trials], "x") for side in both)
        print(f"| {' | '.join([name, *map(median, both), *([median(peer), *ratios] if peer else [''] * 3)])} |")


if __name__ == "__main__":
    main()
