"""Compare runs that began from `model.init_from` with the same models trained from scratch for as many steps.

    python benchmarks/adaptation.py RUN... [--rate 5e-4]

A twin has its run's architecture, tokenizer, objective, batches and validation rows. Only its initial weights and its
learning rate differ, since the run's own rate is too low for random weights.
"""

import argparse
import tempfile
from pathlib import Path

import yaml
from measuring import describe_machine, read_lines, run


def train_twin(folder: Path, rate: float) -> float:
    config = yaml.safe_load((folder / "config.yaml").read_text())
    config["model"]["init_from"], config["data"]["tokenizer"] = None, str(folder)
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch) / "twin.yaml").write_text(yaml.safe_dump(config))
        run("-m", "blankverse", "train", str(path), f"run.dir={scratch}/run", f"optimizer.learning_rate={rate}")
        return read_lines(Path(scratch) / "run/metrics.jsonl")[-1]["validation_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--rate", type=float, default=5e-4, help="the peak learning rate from scratch")
    arguments = parser.parse_args()
    print(describe_machine(("jax",)))
    print("| Run | Steps | Held-out loss | From scratch |\n|---|---|---|---|")
    for folder in arguments.runs:
        last, twin = read_lines(folder / "metrics.jsonl")[-1], train_twin(folder, arguments.rate)
        print(f"| {folder.name} | {last['step']} | {last['validation_loss']:.2f} | {twin:.2f} |", flush=True)


if __name__ == "__main__":
    main()
