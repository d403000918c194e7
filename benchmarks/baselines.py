"""Measure the speed and quality of the baselines.

    python benchmarks/baselines.py ngrams [--tokens 10000000]
    python benchmarks/baselines.py word2vec 'BOOKS/*.txt' questions-words.txt [--seeds 3]
    python benchmarks/baselines.py context train.txt test.txt

`ngrams` times the whole `train` command on Zipf-distributed words, which repeat less than real text and so yield more
n-grams. `word2vec` trains our model and gensim's with the same words and settings, and scores both with gensim.
`context` reports the test perplexity of n-grams and of Bengio's network at each context length.
"""

import argparse
import json
import logging
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import describe_machine, read_lines, run, spread
from studies import finished

import blankverse


def ngrams(arguments: argparse.Namespace, scratch: Path) -> None:
    rng, words = np.random.default_rng(0), np.array([f"w{rank}" for rank in range(200_000)])
    chances = 1 / np.arange(1, len(words) + 1)
    lines = rng.choice(words, (arguments.tokens // 20, 20), p=chances / chances.sum())
    (scratch / "text.txt").write_text("\n".join(map(" ".join, lines.tolist())))
    settings = [f"data.files={scratch}/text.txt", f"run.dir={scratch}/run", f"run.cache_dir={scratch}/cache"]
    start = time.perf_counter()
    output, peak = run("-m", "blankverse", "train", "ngram-kneser-ney", *settings, "--json", quiet=True)
    seconds, figures = time.perf_counter() - start, json.loads(output)["metrics"]
    print(
        f"{lines.size:,} tokens, {figures['ngrams']:,} n-grams: {seconds:.1f} s, of which counting "
        f"{figures['step_seconds']:.1f} s; {peak / 2**30:.2f} GiB"
    )


def word2vec(arguments: argparse.Namespace, scratch: Path) -> None:
    from gensim.models import KeyedVectors, Word2Vec

    print("| Model | Our accuracy, % | gensim's | Our words a second | gensim's | Ratio |\n" + "|---" * 6 + "|")
    for name, output in ((name, output) for output in arguments.outputs for name in ("cbow", "skipgram")):
        trials = []
        for seed in range(arguments.seeds):
            folder = scratch / f"{name}-{output}-{seed}"
            settings = [f"data.files={arguments.files}", "data.holdout=0", f"objective.epochs={arguments.epochs}"]
            settings += [f"objective.output={output}", f"run.seed={seed}", f"run.dir={folder}", "log.every=1"]
            run("-m", "blankverse", "train", f"{name}-tiny", *settings, quiet=True)
            first, *lines = read_lines(folder / "metrics.jsonl")  # The first step compiles.
            speed = (lines[-1]["tokens"] - first["tokens"]) / sum(line["step_seconds"] for line in lines)
            ours = KeyedVectors.load_word2vec_format(blankverse.export(folder, folder / "out").out / "vectors.txt")

            corpus = words_of(folder, scratch / "words.txt")
            kinds = {"sg": name == "skipgram", "hs": output == "hierarchical", "negative": 5 * (output == "negative")}
            rate = first["learning_rate"]
            theirs = Word2Vec(alpha=rate, min_alpha=1e-4 * rate, workers=os.cpu_count(), seed=seed, **kinds)
            theirs.build_vocab(corpus_file=corpus)
            start = time.perf_counter()
            _, read = theirs.train(corpus_file=corpus, total_words=theirs.corpus_total_words, epochs=arguments.epochs)
            their_speed = read / (time.perf_counter() - start)
            accuracies = (100 * one.evaluate_word_analogies(arguments.questions)[0] for one in (ours, theirs.wv))
            trials.append((*accuracies, speed, their_speed, speed / their_speed))
        ours, theirs, *speeds, ratios = map(list, zip(*trials, strict=True))
        cells = [spread(ours), spread(theirs), *(f"{statistics.median(one):,.0f}" for one in speeds), spread(ratios)]
        print(f"| {name}, {output} | {' | '.join(cells)} |", flush=True)


def words_of(folder: Path, out: Path) -> str:
    """Write the run's tokenized corpus with one row per line, for gensim's fastest reader, and return its path."""
    from blankverse.checkpoint.run_folder import RunFolder
    from blankverse.data_pipeline.discovery import locate_text

    if not out.exists():
        record = RunFolder(folder).read_metadata()
        pipeline, size = record.tokenizer.pipeline(), record.config.data.seq_len
        with out.open("w", encoding="utf-8") as file:
            for text in locate_text(record.config.data):
                lines = map(pipeline.normalizer.normalize_str, text.splitlines())
                words = [word for line in lines for word, _ in pipeline.pre_tokenizer.pre_tokenize_str(line)]
                file.writelines(" ".join(words[at : at + size]) + "\n" for at in range(0, len(words), size))
    return str(out)


def context(arguments: argparse.Namespace, scratch: Path) -> None:
    def trained(name: str, recipe: str, *settings: str) -> Path:
        shared = [f"data.files={arguments.train}", "data.min_count=4", "data.holdout=0", f"run.dir={scratch / name}"]
        return finished(recipe, *shared, *settings)

    trigram = trained("trigram", "ngram-kneser-ney", "objective.order=3")
    print("| Words of context | Kneser-Ney | Network | Half and half with the trigram |\n" + "|---" * 4 + "|")
    for words in arguments.words:
        counted = trained(f"ngram-{words}", "ngram-kneser-ney", f"objective.order={words + 1}")
        network = trained(f"nplm-{words}", "nplm-brown", f"model.window={words}", *arguments.set)
        mixed = blankverse.evaluate(network, arguments.test, interpolate=trigram)
        figures = blankverse.evaluate(counted, arguments.test)["perplexity"], mixed[f"perplexity/{network}"]
        print(f"| {words} | {' | '.join(f'{one:.1f}' for one in (*figures, mixed['perplexity']))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    counting, vectors, lengths = (commands.add_parser(one.__name__) for one in (ngrams, word2vec, context))
    counting.add_argument("--tokens", type=int, default=10**7)
    vectors.add_argument("files")
    vectors.add_argument("questions")
    vectors.add_argument("--seeds", type=int, default=3)
    vectors.add_argument("--epochs", type=int, default=5)
    vectors.add_argument("--outputs", nargs="+", default=["negative", "hierarchical"])
    lengths.add_argument("train")
    lengths.add_argument("test")
    lengths.add_argument("--words", nargs="+", type=int, default=[1, 2, 4, 6])
    lengths.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for the network")
    for own, command in ((counting, ngrams), (vectors, word2vec), (lengths, context)):
        own.set_defaults(command=command)
    arguments = parser.parse_args()
    logging.getLogger("blankverse").setLevel(logging.ERROR)
    print(describe_machine(("numpy", "jax", "gensim")), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        arguments.command(arguments, Path(scratch))


if __name__ == "__main__":
    main()
