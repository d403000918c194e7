"""Time `blankverse train` and each peer in turn, on the same model, on the CPU in float32.

    python benchmarks/versus_peers.py [RECIPE ...] [--pairs 5] [--maxtext PYTHON] [--set KEY=VALUE ...]

The peers are transformers, with and without torch.compile, and MaxText if --maxtext names its environment's Python.
Each side runs in a fresh process. Ours is the whole command, with its input pipeline, its logs and its final
checkpoint. Peak memory is the process's largest resident set.
"""

import argparse
import functools
import json
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from measuring import WARMUP_STEPS, describe_machine, read_lines, run, spread, train

# MaxText is fastest on a CPU with no remat and unrolled layers.
MAXTEXT_SETTINGS = """remat_policy=none scan_layers=false attention=dot_product dataset_type=synthetic hardware=cpu
    dtype=float32 weight_dtype=float32 decoder_block=llama2 skip_jax_distributed_system=true run_name=peer
    enable_checkpointing=false enable_tensorboard=false"""
MAXTEXT_NAMES = {
    "base_emb_dim": "hidden_size",
    "base_num_query_heads": "num_attention_heads",
    "base_num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "base_mlp_dim": "intermediate_size",
    "base_num_decoder_layers": "num_hidden_layers",
    "vocab_size": "vocab_size",
    "logits_via_embedding": "tie_word_embeddings",
}


class Measurement(NamedTuple):
    step_seconds: float
    peak_bytes: int


def print_peer_job(recipe: str, overrides: list[str]) -> None:
    """Print the recipe's Hugging Face config and batch shape."""
    import blankverse
    from blankverse.huggingface.families import select_family
    from blankverse.huggingface.writer import build_model_config
    from blankverse.objectives.registry import Objective
    from blankverse.trainer.inputs import open_inputs

    config = blankverse.load_config(recipe, overrides)
    objective = Objective.of(config)
    inputs = open_inputs(objective, None)
    family = select_family(config.sized_model(), objective.device_class.task, inputs.tokenizer)
    job = {
        "config": build_model_config(family, config.sized_model(), inputs.tokenizer),
        "auto_class": family.auto_class,
        "task": family.task,
        "rows": config.train.batch_size,
        "length": config.data.seq_len,
        "targets": inputs.host.fields["targets"].shape[0],
        "steps": config.train.steps,
    }
    print(json.dumps(job))


def peer_job(recipe: str, overrides: list[str]) -> dict:
    # Use a subprocess, because a child's peak memory starts from its parent's.
    return json.loads(run(__file__, recipe, "--peer-job", "--set", *overrides)[0])


def time_transformers(job: dict) -> Measurement:
    output, peak = run(str(Path(__file__).with_name("peer_transformers.py")), json.dumps(job))
    return Measurement(statistics.median(json.loads(output)["seconds"][WARMUP_STEPS:]), peak)


def time_maxtext(python: str, job: dict) -> Measurement:
    # Disable the network, because MaxText and its cloud clients would look for a metadata service.
    offline = ["unshare", "--map-root-user", "--net", "env", "DECOUPLE_GCLOUD=TRUE", "TPU_SKIP_MDS_QUERY=1", python]
    package = run("-c", "import importlib.util as u; print(u.find_spec('maxtext').origin)", python=offline)[0]
    with tempfile.TemporaryDirectory() as folder:
        settings = {theirs: job["config"][ours] for theirs, ours in MAXTEXT_NAMES.items()}
        settings |= {"per_device_batch_size": job["rows"], "max_target_length": job["length"], "steps": job["steps"]}
        settings |= {"base_output_directory": folder, "metrics_file": f"{folder}/metrics", "jax_cache_dir": folder}
        command = ["-m", "maxtext.trainers.pre_train.train", str(Path(package).parent / "configs" / "base.yml")]
        command += [*MAXTEXT_SETTINGS.split(), *(f"{name}={value}" for name, value in settings.items())]
        _, peak = run(*command, python=offline, quiet=True)
        seconds = [line["perf/step_time_seconds"] for line in read_lines(Path(folder) / "metrics")]
    # MaxText runs ahead of its log, so the first steps' times are reported late.
    return Measurement(statistics.median(seconds[WARMUP_STEPS + 1 :]), peak)


def peers_for(job: dict, maxtext: str | None) -> dict[str, Callable[[], Measurement]]:
    peers = {
        "transformers": functools.partial(time_transformers, job),
        "transformers, compiled": functools.partial(time_transformers, job | {"compile": True}),
    }
    if maxtext and job["config"]["model_type"] == "llama":
        peers["MaxText"] = functools.partial(time_maxtext, maxtext, job)
    return peers


def medians(side: list[Measurement]) -> str:
    seconds, peak = map(statistics.median, zip(*side, strict=True))
    return f"{seconds:.2f} s | {peak / 2**30:.2f} GiB"


def compare(recipe: str, overrides: list[str], pairs: int, maxtext: str | None) -> str:
    """Print the recipe's table rows, and return a one-line summary of our utilization."""
    peers = peers_for(peer_job(recipe, overrides), maxtext)
    rounds = [(train(recipe, overrides), {name: time() for name, time in peers.items()}) for _ in range(pairs)]
    ours = [Measurement(figures["step_seconds"], peak) for (figures, peak), _ in rounds]
    print(f"| `{recipe}` | blankverse | {medians(ours)} | | |")
    for name in peers:
        theirs = [measured[name] for _, measured in rounds]
        speed = [peer.step_seconds / own.step_seconds for own, peer in zip(ours, theirs, strict=True)]
        memory = [own.peak_bytes / peer.peak_bytes for own, peer in zip(ours, theirs, strict=True)]
        print(f"| | {name} | {medians(theirs)} | {spread(speed, 'x')} | {spread(memory, 'x')} |", flush=True)
    logged = [figures for (figures, _), _ in rounds]
    mfu = spread([100 * figures["mfu"] for figures in logged], "%")
    waited = spread([100 * figures["input_wait_seconds"] / figures["step_seconds"] for figures in logged], "%")
    return f"{recipe}: {mfu} of the measured matrix peak; waiting for input {waited}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="*", default=["bench-causal", "bench-mlm", "bench-span"])
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--maxtext", metavar="PYTHON")
    parser.add_argument("--set", nargs="*", default=[], dest="overrides", metavar="KEY=VALUE")
    parser.add_argument("--peer-job", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    if arguments.peer_job:
        print_peer_job(arguments.recipes[0], arguments.overrides)
        return
    print(describe_machine(), f"median of {arguments.pairs} pairs (lowest to highest)", sep="; ")
    if arguments.maxtext:
        versions = "from importlib.metadata import version as v; print('MaxText', v('maxtext'), 'on jax', v('jax'))"
        print(run("-c", versions, python=[arguments.maxtext])[0], end="")
    print(f"\n| Recipe | Trainer | Step | Peak memory | Our speed | Our memory |\n{'|---' * 6}|", flush=True)
    notes = [compare(recipe, arguments.overrides, arguments.pairs, arguments.maxtext) for recipe in arguments.recipes]
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
