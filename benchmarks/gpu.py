"""Time models on one GPU, four of them against compiled transformers, or check that they resume bit for bit.

    python benchmarks/gpu.py [MODEL ...] [--resume] [--toy] [--set KEY=VALUE ...]

Run `blankverse doctor` first. This needs blankverse[cuda], PyTorch for CUDA, transformers and 50 GB in $TMPDIR, and no
network. Both sides keep float32 weights and compute in bfloat16. The text is the built-in corpus, unless
`--set data.files=...` names another. `--toy` runs the same code on a CPU, with tiny models.
"""

import argparse
import filecmp
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lower_bound import MODELS, TWINS
from measuring import describe_machine, read_lines, run, train
from versus_peers import peer_job, time_transformers

COMMON = ["data.built_in_corpus=true", "data.vocab_size=4096", "data.holdout=0", "train.steps=39", "log.every=10"]
TOY = ["model.width=32", "model.layers=1", "model.heads=2", "model.kv_heads=2", "model.ffn_width=64"]
TOY += ["model.min_vocab_size=null", "data.seq_len=64", "train.batch_size=2"]
TOY_TWINS = {"MoE-layers": ["model.expert_width=null"], "Llama-8B-layers-FP8": ["train.emulate_quantization=true"]}
SAVED_STEP = 20


def report_speed(name: str, recipe: str, overrides: list[str], *, on_gpu: bool) -> None:
    # The peer's rows are one text each, so isolating documents would let our attention do less work.
    if name.startswith("Llama"):
        overrides = ["train.isolate_documents=false", *overrides]
    ours, _ = train(recipe, overrides)
    cells = [name, f"{ours['tokens_per_second']:,.0f}", f"{ours['mfu']:.0%}"]
    cells += [f"{1000 * ours['step_seconds']:,.1f} ms", "", ""]
    if name not in TWINS:
        peer = time_transformers(peer_job(recipe, overrides) | {"compile": True, "on_gpu": on_gpu}).step_seconds
        cells[-2:] = f"{1000 * peer:,.1f} ms", f"{peer / ours['step_seconds']:.2f}x"
    print(f"| {' | '.join(cells)} |", flush=True)


def resumes_exactly(recipe: str, overrides: list[str]) -> bool:
    """Compare the log and the export of an uninterrupted run with those of a run killed after a checkpoint."""
    with tempfile.TemporaryDirectory() as scratch:
        results = []
        for is_killed in (False, True):
            folder, export = Path(scratch) / "run", Path(scratch) / f"export-{is_killed}"
            command = ["-m", "blankverse", "train", recipe, *overrides, f"run.dir={folder}", "checkpoint.keep=1"]
            if is_killed:
                # Stopping at that step would change the schedule, so the process is killed once the step is saved.
                process = subprocess.Popen(
                    [sys.executable, *command, f"checkpoint.every={SAVED_STEP}"], stdout=sys.stderr
                )
                while process.poll() is None and not (folder / "checkpoints" / str(SAVED_STEP)).exists():
                    time.sleep(0.01)
                process.kill()
                process.wait()
            log, _ = run(*command)
            if is_killed and f"from step {SAVED_STEP}" not in log:
                sys.exit(f"the run was not killed between step {SAVED_STEP} and its next checkpoint:\n{log}")
            run("-m", "blankverse", "export", str(folder), "--out", str(export))
            results.append((export, [line["loss"] for line in read_lines(folder / "metrics.jsonl")]))
            shutil.rmtree(folder)
        (export, losses), (other_export, other_losses) = results
        weights = [path.name for path in export.glob("*.safetensors")]
        return losses == other_losses and filecmp.cmpfiles(export, other_export, weights, shallow=False)[0] == weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}; by default all")
    parser.add_argument("--resume", action="store_true", help="kill, resume and export each model, without timing it")
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--set", nargs="*", default=[], dest="overrides", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    if arguments.toy:
        os.environ["JAX_PLATFORMS"] = "cpu"
    # Use a subprocess, because JAX holds GPU memory until it exits.
    platform, kind = run("-c", "import jax; print(jax.default_backend(), jax.devices()[0].device_kind)")[0].split(
        " ", 1
    )
    if platform != "gpu" and not arguments.toy:
        sys.exit("JAX sees no GPU. Run `blankverse doctor`, or try --toy.")
    print(f"{kind.strip()}; {describe_machine()}\n", flush=True)
    if not arguments.resume:
        print(f"| Model | Tokens a second | MFU | Step | transformers' step | Speed |\n{'|---' * 6}|", flush=True)
    failures = 0
    for name in arguments.models or MODELS:
        recipe, *overrides = [*MODELS[name].split(), *COMMON, *(TOY if arguments.toy else []), *arguments.overrides]
        if arguments.toy and name in TWINS:
            overrides += TOY_TWINS.get(name, [])
        if not arguments.resume:
            report_speed(name, recipe, overrides, on_gpu=not arguments.toy)
        elif resumes_exactly(recipe, overrides):
            print(f"{name}: resumed to the same losses and exported the same weights", flush=True)
        else:
            print(f"{name}: DIFFERS after a resume", flush=True)
            failures += 1
    sys.exit(failures)


if __name__ == "__main__":
    main()
