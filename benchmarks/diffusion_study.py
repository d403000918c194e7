"""Compare samples from masked diffusion and from a causal model of the same size, trained on the same tokens.

    python benchmarks/diffusion_study.py BOOKS... [--plot benchmarks/diffusion.svg]

GPT-2 scores the samples. A model that repeats itself scores well, so the samples' entropy is reported too.
"""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from measuring import describe_machine
from studies import held_out, parser, token_losses, trained

import blankverse

if TYPE_CHECKING:
    from blankverse.checkpoint.trained import TrainedModel

SETTINGS = ["model.width=192", "model.layers=3", "model.heads=6", "model.kv_heads=6", "model.ffn_width=384"]
SETTINGS += ["model.tied_head=true", "data.vocab_size=2048", "data.seq_len=64", "data.holdout=0.02"]
SETTINGS += ["train.steps=2400", "train.batch_size=32", "optimizer.learning_rate=2e-3"]
RECIPES = {"diffusion": "mdlm-tiny", "causal": "llama-tiny"}
SAMPLERS = {
    "ancestral": {"sampler": "ancestral"},
    "confidence": {"sampler": "confidence"},
    "blocks of 15": {"sampler": "confidence", "block_length": 15},
}
STEPS, SAMPLES, TOKENS = (4, 8, 15, 30, 60), 64, 60


class Point(NamedTuple):
    steps: int
    perplexity: float
    entropy: float
    speed: float
    """Tokens a second, for one sample at a time."""


def quality(judge: "TrainedModel", samples: list[tuple[str, list[int]]]) -> tuple[float, float]:
    rows = [judge.tokenizer.encode(text)[:96] for text, _ in samples]
    losses = np.concatenate(token_losses(judge, [row for row in rows if len(row) > 1], 96))
    shares = (np.unique(ids, return_counts=True)[1] / len(ids) for _, ids in samples)
    return float(np.exp(losses.mean())), float(np.mean([-(own * np.log(own)).sum() for own in shares]))


def measured(model: "TrainedModel", judge: "TrainedModel", **options: Any) -> Point:
    options |= {"max_new_tokens": TOKENS, "temperature": 1}
    samples = blankverse.generate(model, ["\n"] * SAMPLES, **options)
    speeds = []
    for seed in range(21):
        began = time.perf_counter()
        tokens = len(blankverse.generate(model, "\n", seed=seed, **options).token_ids)
        speeds.append(tokens / (time.perf_counter() - began))
    scores = quality(judge, [(one.text, one.token_ids) for one in samples])
    return Point(options.get("steps", TOKENS), *scores, float(np.median(speeds)))


def plot(curves: dict[str, list[Point]], real: tuple[float, float], path: Path) -> None:
    import matplotlib.pyplot as plt
    from matplotlib.ticker import LogLocator

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "fixed", "font.size": 9}
    figure, grid = plt.subplots(2, 2, figsize=(8, 5), sharex="col", sharey="row", layout="constrained")
    for row, y, reference in zip(grid, ("perplexity", "entropy"), real, strict=True):
        for axes, x in zip(row, ("steps", "speed"), strict=True):
            for name, points in curves.items():
                style = "k*" if name == "causal" else "o-"
                axes.plot(*([getattr(one, key) for one in points] for key in (x, y)), style, label=name, markersize=5)
            axes.axhline(reference, color="grey", linestyle=":", label="held-out text")
            axes.set_xscale("log")
    grid[0, 0].set(yscale="log", ylabel="perplexity under GPT-2")
    grid[1, 0].set(ylabel="entropy of a sample, nats", xlabel="steps", xticks=STEPS, xticklabels=STEPS)
    grid[1, 1].set(xlabel="tokens a second")
    grid[1, 1].xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:,.0f}")
    for axes in grid.flat:
        axes.xaxis.minorticks_off()
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    options = parser(__doc__)
    options.add_argument("files", nargs="+")
    options.add_argument("--plot", type=Path, help="needs matplotlib")
    arguments = options.parse_args()
    files = f"data.files=[{', '.join(arguments.files)}]"
    models = {name: trained(arguments.runs / name, recipe, files, *SETTINGS) for name, recipe in RECIPES.items()}
    if arguments.train_only:
        return
    judge, text = blankverse.load("openai-community/gpt2"), np.concatenate(held_out(models["causal"]))
    windows = [text[at : at + TOKENS] for at in np.linspace(0, len(text) - TOKENS, SAMPLES, dtype=int)]
    real = quality(judge, [(models["causal"].tokenizer.decode(ids), ids) for ids in windows])
    curves = {
        name: [measured(models["diffusion"], judge, steps=steps, **own) for steps in STEPS]
        for name, own in SAMPLERS.items()
    } | {"causal": [measured(models["causal"], judge)]}
    print(describe_machine(("jax",)))
    print(*(f"{name}: {sum(one.size for one in own.params.values()):,} parameters" for name, own in models.items()))
    print(f"\n| Sampler | Steps | Perplexity | Entropy | Tokens a second |\n{'|---' * 5}|")
    for name, points in curves.items():
        for one in points:
            print(f"| {name} | {one.steps} | {one.perplexity:,.0f} | {one.entropy:.2f} | {one.speed:,.0f} |")
    print(f"| held-out text | | {real[0]:,.0f} | {real[1]:.2f} | |")
    if arguments.plot:
        plot(curves, real, arguments.plot)


if __name__ == "__main__":
    main()
