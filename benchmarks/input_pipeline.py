"""Time `prepare` against the bare tokenizer, and the loader against transformers' collator, on one core.

    python benchmarks/input_pipeline.py [FILES ...] [--megabytes 10 100] [--pairs 5] [--scratch DIR] [--only WHAT]

The files' paragraphs, or those of the built-in corpus, are joined into documents of about 4,000 characters on average,
and repeated to each size as JSON Lines. The loader is timed on the largest store, and on one of short documents.

`--only checksums` reports the time that verifying a store adds to a batch, as a fraction of a training step.
`--only long-document` reports the peak memory of `prepare` on one Chinese document of N million characters.
"""

import argparse
import itertools
import json
import os
import random
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from measuring import describe_machine, run, spread, train

VOCABULARY, ROWS, LENGTH = 32_000, 256, 512
STEP_ROWS = 4
SECONDS_A_TRIAL = 1.0


def write_corpus(path: Path, files: list[str], size: int, mean_characters: int) -> None:
    from blankverse.configs.data import FilesConfig
    from blankverse.data_pipeline.discovery import locate_text

    corpus, rng = locate_text(FilesConfig(files=tuple(files) or None)), random.Random(0)
    separator = "\n\n" if mean_characters > 1000 else "\n"
    pieces = itertools.cycle([piece for text in corpus for piece in re.split(f"{separator}+", text) if piece.strip()])
    with path.open("w", encoding="utf-8") as file:
        while size > 0:
            wanted, text = rng.expovariate(1 / mean_characters), next(pieces)
            while len(text) < wanted:
                text += separator + next(pieces)
            size -= file.write(json.dumps({"text": text}) + "\n")


def bare_seconds(corpus: Path, tokenizer: Path) -> float:
    """Time the tokenizer library's fastest call, excluding reading the file and storing the ids."""
    import sentencepiece
    import tokenizers

    if (tokenizer / "tokenizer.model").exists():
        model = sentencepiece.SentencePieceProcessor(str(tokenizer / "tokenizer.model"))
        encode = lambda texts: model.encode(texts, return_type="numpy")  # noqa: E731
    else:
        pipeline = tokenizers.Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
        encode = lambda texts: pipeline.encode_batch_fast(texts, add_special_tokens=False)  # noqa: E731
    seconds = 0.0
    with corpus.open(encoding="utf-8") as lines:
        while texts := [json.loads(line)["text"] for line in itertools.islice(lines, 256)]:
            start = time.perf_counter()
            encode(texts)
            seconds += time.perf_counter() - start
    return seconds


def tokens_a_second(work: Callable[[], int]) -> float:
    start, tokens = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS_A_TRIAL:
        tokens += work()
    return tokens / (time.perf_counter() - start)


def loader_of(recipe: str, store: Path, *settings: str) -> Callable[[], int]:
    """Return a function that builds the next batch and returns its number of input tokens."""
    import blankverse
    from blankverse.objectives.registry import Objective
    from blankverse.trainer.inputs import open_inputs

    config = blankverse.load_config(recipe, [f"data.files={store}", f"train.batch_size={ROWS}", *settings])
    batches = open_inputs(Objective.of(config), None).loader.training(1, 10**9)
    steps = itertools.count()
    return lambda: int((batches[next(steps)].arrays["segments"] > 0).sum())


def collators(store: Path, folder: Path) -> Iterator[Callable[[], int]]:
    """Yield functions that run the whole collator, and then only its masking step, on rows in memory."""
    import numpy as np
    import transformers

    from blankverse.data_pipeline.stores.manifest import Manifest
    from blankverse.huggingface.tokenizer import convert_tokenizer
    from blankverse.storage.folders import Folder

    manifest = Manifest.find(Folder(str(store)))
    convert_tokenizer(manifest.tokenizer(), ((), ())).save(str(folder / "peer.json"))
    roles = {"mask_token": "[MASK]", "pad_token": "<pad>", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "peer.json"), **roles)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, return_tensors="np")
    ids = np.resize(np.concatenate(list(itertools.islice(manifest.open(), 1000))), (ROWS, LENGTH)).astype(np.int64)
    special = np.zeros_like(ids)
    # The collator accepts either form, so use the faster one.
    forms = (list(ids), [{"input_ids": row, "special_tokens_mask": special[0]} for row in ids])
    yield max((lambda rows=rows: collator(rows)["input_ids"].size for rows in forms), key=tokens_a_second)
    yield lambda: collator.numpy_mask_tokens(ids.copy(), special)[0].size


def report_loader(store: Path, title: str, pairs: int) -> None:
    sides = {name: loader_of(f"bench-{name}", store) for name in ("causal", "span", "mlm")}
    sides |= dict(zip(("collator", "masking"), collators(store, store.parent), strict=True))
    trials = [{name: tokens_a_second(work) / 1e6 for name, work in sides.items()} for _ in range(pairs)]
    cells = [f"{statistics.median(trial[name] for trial in trials):.1f}" for name in sides]
    ratios = [spread([trial["mlm"] / trial[peer] for trial in trials], "x") for peer in ("collator", "masking")]
    print(f"| {' | '.join([title, *cells, *ratios])} |", flush=True)


def report_prepare(corpus: Path, tokenizer: Path, store: Path, pairs: int) -> None:
    trials = []
    for _ in range(pairs):
        run("-c", "import shutil, sys; shutil.rmtree(sys.argv[1], ignore_errors=True)", str(store))
        start = time.perf_counter()
        _, peak = run("-m", "blankverse", "prepare", str(corpus), "--tokenizer", str(tokenizer), "--out", str(store))
        ours = time.perf_counter() - start
        trials.append((ours, float(run(__file__, "--step", "bare", str(corpus), str(tokenizer))[0]), peak))
    ours, bare, peak = (statistics.median(column) for column in zip(*trials, strict=True))
    cells = [tokenizer.name, f"{corpus.stat().st_size / 1e6:,.0f} MB", f"{ours:.1f} s", f"{bare:.1f} s"]
    print(
        f"| {' | '.join(cells)} | {spread([one[1] / one[0] for one in trials], 'x')} | {peak / 1e6:.0f} MB |",
        flush=True,
    )


def report_checksums(store: Path, title: str, step_seconds: float, pairs: int) -> None:
    """Time reads against the same store as version 1, which has no checksums. Cached reads are verified once."""
    unchecked = store.with_name(f"{store.name}-unchecked")
    shutil.copytree(store, unchecked)
    manifest = json.loads((store / "token_store.json").read_text()) | {"format_version": 1}
    del manifest["own_crc"]
    (unchecked / "token_store.json").write_text(json.dumps(manifest))
    for cache in ("null", "0"):
        sides = [loader_of("bench-causal", one, f"data.read_ahead_mib={cache}") for one in (store, unchecked)]
        trials = [[STEP_ROWS * LENGTH / tokens_a_second(side) for side in sides] for _ in range(pairs)]
        cells = [f"{1e3 * statistics.median(column):.3f} ms" for column in zip(*trials, strict=True)]
        shares = [100 * (verified - plain) / step_seconds for verified, plain in trials]
        cells += [f"{statistics.median(shares):.3f}% (at most {max(shares):.3f}%)"]
        print(f"| {' | '.join([title, 'none' if cache == '0' else 'default', *cells])} |", flush=True)


def measure_checksums(folder: Path, size: int, pairs: int) -> None:
    options = ["--vocab-size", str(VOCABULARY), "--out", str(folder / "tokenizer")]
    run("-m", "blankverse", "tokenizer", "train", f"{folder}/{size}.jsonl", *options)
    with (
        (folder / f"{size}.jsonl").open(encoding="utf-8") as lines,
        (folder / "one.txt").open("w", encoding="utf-8") as one,
    ):
        one.writelines(json.loads(line)["text"] + "\n\n" for line in lines)
    stores = {"4,000 characters": f"{size}.jsonl", "100 characters": "short.jsonl", "the whole text": "one.txt"}
    for name in stores.values():
        options = ["--tokenizer", f"{folder}/tokenizer", "--out", f"{folder}/{name}.store"]
        run("-m", "blankverse", "prepare", str(folder / name), *options)
    step_seconds = train("bench-causal", [f"data.files={folder}/one.txt.store", "train.steps=5"])[0]["step_seconds"]
    print(f"A step of bench-causal, {STEP_ROWS} rows of {LENGTH}, takes {step_seconds:.2f} s. Its rows take:\n")
    print("| A document has | Cache | Verified | Not verified | Share of the step |\n|---|---|---|---|---|")
    for title, name in stores.items():
        report_checksums(folder / f"{name}.store", title, step_seconds, pairs)


def write_chinese(path: Path, characters: int) -> None:
    """Write words of random ideographs with Zipf frequencies, with no spaces."""
    rng = random.Random(0)
    words = ["".join(chr(0x4E00 + rng.randrange(3000)) for _ in range(rng.randint(1, 3))) for _ in range(20_000)]
    words[:3] = "\uff0c", "\u3002", "\u3002\n"
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    with path.open("w", encoding="utf-8") as file:
        while characters > 0:
            characters -= file.write("".join(rng.choices(words, cum_weights=weights, k=10_000))[:characters])


def measure_long_document(folder: Path, sizes: list[int]) -> None:
    write_chinese(folder / "sample.txt", 10**6)
    run(
        "-m", "blankverse", "tokenizer", "train", f"{folder}/sample.txt", "--vocab-size", "8000", "--out", f"{folder}/t"
    )
    print("| Characters | `prepare` | Peak memory |\n|---|---|---|")
    for size in sizes:
        write_chinese(folder / "text.txt", size * 10**6)
        start, options = time.perf_counter(), ["--tokenizer", f"{folder}/t", "--out", f"{folder}/{size}"]
        _, peak = run("-m", "blankverse", "prepare", f"{folder}/text.txt", *options)
        print(f"| {size} million | {time.perf_counter() - start:.0f} s | {peak / 1e6:.0f} MB |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--pairs", type=int, default=5, help="for the loader and the smallest size; the others get one")
    parser.add_argument("--scratch", help="where to put the corpora and the stores")
    parser.add_argument("--only", choices=["checksums", "long-document"], help="measure this instead of speed")
    parser.add_argument("--step", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    # Each stage runs in a subprocess, because a child's peak memory starts from its parent's.
    match arguments.step:
        case ["bare", corpus, tokenizer]:
            return print(bare_seconds(Path(corpus), Path(tokenizer)))
        case ["corpus", path, size, mean_characters]:
            return write_corpus(Path(path), arguments.files, int(size) * 10**6, int(mean_characters))

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(describe_machine(("sentencepiece", "tokenizers", "tensorstore", "transformers")), "on one core\n", sep="; ")
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        folder, sizes = Path(scratch), sorted(arguments.megabytes)
        if arguments.only == "long-document":
            return measure_long_document(folder, sizes)
        for name, size, mean_characters in [*((size, size, 4000) for size in sizes), ("short", sizes[0], 100)]:
            run(
                __file__,
                *arguments.files,
                "--step",
                "corpus",
                f"{folder}/{name}.jsonl",
                str(size),
                str(mean_characters),
            )
        if arguments.only == "checksums":
            return measure_checksums(folder, sizes[-1], arguments.pairs)
        print("| Tokenizer | Text | `prepare` | Bare tokenizer | Speed | Peak memory |\n|---|---|---|---|---|---|")
        for kind in ("byte-bpe", "bpe"):
            options = ["--vocab-size", str(VOCABULARY), "--kind", kind, "--out", str(folder / kind)]
            run("-m", "blankverse", "tokenizer", "train", f"{folder}/{sizes[0]}.jsonl", *options)
            for size in sizes:
                pairs = arguments.pairs if size == sizes[0] else 1
                report_prepare(folder / f"{size}.jsonl", folder / kind, folder / "long", pairs)
        run(
            "-m",
            "blankverse",
            "prepare",
            f"{folder}/short.jsonl",
            "--tokenizer",
            f"{folder}/bpe",
            "--out",
            f"{folder}/short",
        )

        print("\nMillions of tokens a second:\n")
        print(
            "| Documents | Causal | Span | MLM | Collator | Its masking step | MLM over the collator | Over the step |"
        )
        print("|---|---|---|---|---|---|---|---|")
        for store in (folder / "long", folder / "short"):
            counts = json.loads((store / "token_store.json").read_text())
            title = f"{counts['documents']:,} of {counts['tokens'] / counts['documents']:,.0f} tokens"
            report_loader(store, title, arguments.pairs)
    return None


if __name__ == "__main__":
    main()
