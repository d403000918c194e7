"""Measure each paper-scale recipe's bucket requests per second, summed over the hosts of its target.

    python benchmarks/bucket_requests.py [RECIPE[@TARGET] ...] [--document-tokens N] [--sources N] [--kept-validation]

One host's loader reads a synthetic store of 100 billion tokens from a loopback S3 service that counts every request.
The steady-state count, including validation, is scaled to all hosts and to the step time at 40% MFU.
"""

import argparse
import itertools
import logging
import math
import os
from collections.abc import Iterable
from typing import NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"

import numpy as np
from loopback_bucket import Bucket, serving
from measuring import describe_machine

import blankverse
from blankverse.baselines.settings import Baseline, is_baseline
from blankverse.baselines.word2vec.batches import CenterBatcher
from blankverse.configs.data import SourceConfig
from blankverse.configs.schema import Config
from blankverse.data_pipeline.batches import BatchMaker, HostBatch, batch_fields
from blankverse.data_pipeline.loader import Loader
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.data_pipeline.tokenizers.trainer import train_tokenizer
from blankverse.launch.targets import Target
from blankverse.objectives.registry import Objective
from blankverse.trainer.throughput import rated_tflops

# A recipe with no memory plan in benchmarks/README.md uses the target of the most similar one.
TARGETS = {
    "v4-32": "bert-base bert-large bert-nsp-base spanbert-large electra-base",
    "v4-128": "albert-base electra-large",
    "v5p-128": "modernbert-base",
    "v5p-256": "roberta-base roberta-large xlnet-large",
    "v5e-256": "gpt2-small gpt2-xl",
    "v6e-256": "llama3-8b fim-7b mtp-7b llada-8b",
    "v5p-1024": "llama3-70b",
    "v5e-128": "t5-base t5-1.1-base prefix-base",
    "v5p-512": "t5-1.1-xxl ul2-20b",
    "h100-8": "mdlm-small sedd-small d3pm-lm1b diffusion-lm-base elmo-original",
    "h100-1": "nplm-brown",
    "cpu": "cbow-news skipgram-news",
}
MFU, WORD2VEC_WORDS_A_SECOND = 0.4, 1.2e6
PARTS, PART_TOKENS = 25_000, 4_000_000
FIRST_STEP, COUNTED_TOKENS, COUNTED_SHUFFLED_ROWS = 1000, 3e7, 1024


class Job(NamedTuple):
    tokenizer: Tokenizer
    maker: BatchMaker
    hosts: int
    step_seconds: float


def job_of(config: Config, target_name: str) -> Job:
    rows, text = config.train.batch_size, [" ".join(map("".join, itertools.permutations("abcde")))]
    if is_baseline(config):
        tokenizer = train_tokenizer(text, 1000, ())
        maker = CenterBatcher(Baseline.of(config).settings, np.ones(len(tokenizer), np.int64), config.data.seq_len)
        return Job(tokenizer, maker, 1, rows * config.data.seq_len / WORD2VEC_WORDS_A_SECOND)
    objective, target = Objective.of(config), Target.from_name(target_name)
    tokenizer = train_tokenizer(text, 1000, objective.special_tokens)
    host = objective.host_half(tokenizer)
    flops = rows * objective.device_half(config.data.vocab_size).training_flops(batch_fields(host))
    return Job(tokenizer, host, target.hosts, flops / (MFU * rated_tflops(target.chip.kind) * 1e12 * target.devices))


def measure(bucket: Bucket, recipe: str, target: str, arguments: argparse.Namespace) -> str:
    document_tokens, sources = arguments.document_tokens, arguments.sources
    config = blankverse.load_config(recipe)
    job, size = job_of(config, target), config.train.batch_size
    rows = slice(job.hosts // 2 * size // job.hosts, (job.hosts // 2 + 1) * size // job.hosts)
    rng, stores = np.random.default_rng(0), {}
    for name in map(str, range(sources)):
        lengths = 1 + rng.lognormal(math.log(document_tokens) - 0.5, 1, PART_TOKENS // document_tokens).astype(int)
        stores[name] = bucket.put_store(name, job.tokenizer, lengths, PARTS, max(config.data.vocab_size, 1000))
    mixture = {name: SourceConfig(files=(name,), weight=1 / (1 + int(name))) for name in stores}

    def loader_with(block_rows: int | None) -> Loader:
        data = config.data.model_copy(update={"block_rows": block_rows, "sources": mixture})
        return Loader(data, stores, job.maker, batch_size=size, seed=0)

    def cost(batches: Iterable[HostBatch]) -> np.ndarray:
        """Return the requests and bytes needed to read `batches`, scaled to all hosts."""
        bucket.answered.clear()
        for _ in batches:
            pass
        return job.hosts * np.array([len(bucket.answered), sum(bucket.answered)], float)

    def cost_a_step(loader: Loader, warm_up: int, counted_rows: float) -> np.ndarray:
        steps, batches = math.ceil(counted_rows * job.hosts / size), loader.training(FIRST_STEP, 10**9, rows)
        cost(batches[at] for at in range(warm_up))
        return cost(batches[warm_up + at] for at in range(steps)) / steps

    loader = loader_with(None)
    for _ in range(2 if arguments.kept_validation else 1):
        held_out = cost(itertools.chain(*loader.validation(config.eval.max_rows, rows).values())) / config.eval.every
    # After two rounds of the rarest source's lanes, a host has opened nearly all the lanes that it shares.
    rarest = min(one.weight for one in mixture.values()) / sum(one.weight for one in mixture.values())
    warm_up = math.ceil(2 * config.data.open_blocks / (size * rarest))
    shuffled = cost_a_step(loader_with(1), 0, COUNTED_SHUFFLED_ROWS) + held_out
    blocks = cost_a_step(loader, warm_up, COUNTED_TOKENS / config.data.seq_len) + held_out
    before, after, read = (value / job.step_seconds for value in (shuffled[0], *blocks))
    cells = [f"`{recipe}`", f"`{target}`", f"{job.hosts}", f"{size / job.step_seconds:,.0f}"]
    return f"| {' | '.join(cells)} | {before:,.0f} | {after:,.0f} | {read / 1e6:,.0f} |"


def main() -> None:
    targets = {recipe: target for target, recipes in TARGETS.items() for recipe in recipes.split()}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="*", default=list(targets))
    parser.add_argument("--document-tokens", type=int, default=1000, help="the mean of a log-normal distribution")
    parser.add_argument("--sources", type=int, default=1, help="a mixture with weights 1, 1/2, 1/3 and so on")
    parser.add_argument("--kept-validation", action="store_true", help="count a later validation instead of the first")
    arguments = parser.parse_args()
    logging.getLogger("blankverse").setLevel(logging.ERROR)  # The full shuffle triggers a warning.
    print(describe_machine(("tensorstore",)), end="\n\n")
    print("| Recipe | Target | Hosts | Rows a second | Requests a second, full shuffle | In blocks | MB a second |")
    print("|---|---|---|---|---|---|---|")
    with serving() as bucket:
        for recipe, _, target in (one.partition("@") for one in arguments.recipes):
            line = measure(bucket, recipe, target or targets[recipe], arguments)
            print(line, flush=True)


if __name__ == "__main__":
    main()
