"""Train a model with each kind of extra head on the built-in source code, and time speculative decoding.

    python benchmarks/speculative_study.py

Each of 24 held-out prompts of 48 tokens is continued for 64 tokens, alternately with and without drafting.
"""

import statistics
import time

from measuring import describe_machine, spread
from studies import held_out, parser, trained

import blankverse

SETTINGS = ["model.width=192", "model.layers=8", "model.heads=6", "model.ffn_width=512", "data.vocab_size=2048"]
SETTINGS += ["data.holdout=0.03", "train.steps=1600", "train.batch_size=8", "optimizer.learning_rate=1.5e-3"]
SETTINGS += ["objective.depth=2"]
RECIPES = {"sequential": "mtp-deepseek-tiny", "parallel": "mtp-tiny"}
PROMPTS, PAIRS = 24, 5


def main() -> None:
    arguments = parser(__doc__).parse_args()
    models = {name: trained(arguments.runs / f"mtp-{name}", recipe, *SETTINGS) for name, recipe in RECIPES.items()}
    if arguments.train_only:
        return
    print(describe_machine(("jax",)))
    print(f"\n| Heads | Temperature | Accepted | Tokens a pass | Plain | Speculative | Speed |\n{'|---' * 7}|")
    for name, model in models.items():
        starts = [ids[at : at + 48] for ids in held_out(model) for at in range(0, len(ids) - 48, 48)]
        prompts = [model.tokenizer.decode(ids) for ids in starts[:: len(starts) // PROMPTS][:PROMPTS]]
        for temperature in (0, 1):
            speeds, results = {False: [], True: []}, {}
            for speculative in (False, True) * (1 + PAIRS):
                options, began = {"temperature": temperature, "speculative": speculative}, time.perf_counter()
                own = [blankverse.generate(model, text, seed=seed, **options) for seed, text in enumerate(prompts)]
                speeds[speculative].append(sum(len(one.token_ids) for one in own) / (time.perf_counter() - began))
                results[speculative] = own
            assert temperature or [one.token_ids for one in results[False]] == [one.token_ids for one in results[True]]
            accepted, drafted, passes = (
                sum(getattr(one, key) for one in own) for key in ("accepted", "drafted", "passes")
            )
            plain, drafting = speeds[False][1:], speeds[True][1:]
            cells = [name, str(temperature), f"{accepted / drafted:.0%}"]
            cells += [f"{sum(len(one.token_ids) for one in own) / passes:.2f}"]
            cells += [f"{statistics.median(side):,.0f}" for side in (plain, drafting)]
            print(f"| {' | '.join(cells)} | {spread([b / a for a, b in zip(plain, drafting, strict=True)], 'x')} |")


if __name__ == "__main__":
    main()
