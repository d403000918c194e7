"""Compare experts and 8-bit matmuls with their plain twins, on this machine.

    python benchmarks/scaling.py speed [--set KEY=VALUE ...]
    python benchmarks/scaling.py experts|quantization FILES... [--seeds N] [--set KEY=VALUE ...]

`speed` times `bench-causal` with 4 of 32 experts active, and its dense twin. The others train tiny recipes on the
files, and report the validation loss. Hardware with no 8-bit units emulates their rounding.
"""

import argparse
import json
import statistics

from measuring import describe_machine, logged_steps, train

EXPERTS = ["model.experts=32", "model.experts_per_token=4", "model.expert_width=384"]
EMULATED = "llama-tiny model.dtype=bfloat16 train.emulate_quantization=true"
STUDIES = {
    "experts": {
        "dense": "llama-tiny",
        "2 of 8 experts": "moe-tiny",
        "scaled, weak balance": "moe-tiny model.router_scale=2 model.balance_loss=0.001",
        "sigmoid, one shared": "moe-tiny model.router=sigmoid model.router_scale=2 model.expert_width=128 "
        "model.shared_experts=1",
    },
    "quantization": {
        "bfloat16": "llama-tiny model.dtype=bfloat16",
        "fp8": f"{EMULATED} train.quantization=fp8",
        "int8": f"{EMULATED} train.quantization=int8",
    },
}


def report_speed(overrides: list[str]) -> None:
    dense, sparse = (train("bench-causal", ["train.steps=7", *own, *overrides])[0] for own in ([], EXPERTS))
    print(f"dense {dense['step_seconds']:.2f} s, experts {sparse['step_seconds']:.2f} s a step")
    print(f"{sparse['step_seconds'] / dense['step_seconds']:.2f} times the dense twin's time")


def report_losses(study: str, files: list[str], seeds: int, overrides: list[str]) -> None:
    print(f"| Model | Validation loss by seed | Mean | Against the first |\n{'|---' * 4}|")
    means = []
    for name, settings in STUDIES[study].items():
        recipe, *own = [*settings.split(), f"data.files={json.dumps(files)}", "log.every=100", *overrides]
        losses = [logged_steps(recipe, [*own, f"run.seed={seed}"])[0][-1]["validation_loss"] for seed in range(seeds)]
        means.append(statistics.mean(losses))
        each = ", ".join(f"{loss:.3f}" for loss in losses)
        print(f"| {name} | {each} | {means[-1]:.3f} | {means[-1] / means[0] - 1:+.2%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["speed", *STUDIES])
    parser.add_argument("files", nargs="*")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--set", nargs="*", default=[], dest="overrides", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    if bool(arguments.files) == (arguments.study == "speed"):
        parser.error("the studies of the loss need files, and `speed` takes none")
    print(f"{describe_machine(('jax',))}\n", flush=True)
    if arguments.study == "speed":
        report_speed(arguments.overrides)
    else:
        report_losses(arguments.study, arguments.files, arguments.seeds, arguments.overrides)


if __name__ == "__main__":
    main()
