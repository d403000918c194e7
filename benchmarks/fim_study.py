"""Compare two models, with and without FIM, trained on the same tokens of the built-in source code.

    python benchmarks/fim_study.py

Both are scored on the same middles of held-out code, split at random characters, and on left-to-right loss.
"""

import numpy as np
from studies import held_out, parser, token_losses, trained

from blankverse.data_pipeline.fim import Fim, FimSettings

LENGTH, CUTS = 128, 4
SETTINGS = ["model.width=192", "model.layers=3", "model.heads=6", "model.ffn_width=512", "data.vocab_size=2048"]
SETTINGS += [f"data.seq_len={LENGTH}", "data.holdout=0.03", "train.steps=2000", "optimizer.learning_rate=2e-3"]


def main() -> None:
    arguments = parser(__doc__).parse_args()
    models = {
        rate: trained(arguments.runs / f"fim-{rate}", "fim-tiny", *SETTINGS, f"objective.fim_rate={rate}")
        for rate in (0, 0.5)
    }
    if arguments.train_only:
        return
    tokenizer, size = models[0].tokenizer, LENGTH - 16
    windows = [ids[at : at + size] for ids in held_out(models[0]) for at in range(0, len(ids) - size, size)]
    fim, start = Fim(FimSettings(), tokenizer), [tokenizer["bos"]]
    texts = [tokenizer.decode(ids) for ids in windows] * CUTS
    parts = fim.cut(texts, np.random.default_rng(0).random((len(texts), 4)))
    parts = [one for one in parts if len(one.middle) and sum(map(len, one[:3])) + 4 <= LENGTH]
    sizes = np.array([len(one.middle) for one in parts])
    contexts = {
        "the prefix": [np.concatenate([start, one.prefix, one.middle]) for one in parts],
        "PSM": [np.concatenate([start, *fim.arrange(one._replace(layout="psm"))]) for one in parts],
        "SPM": [np.concatenate([start, *fim.arrange(one._replace(layout="joined"))]) for one in parts],
    }
    print(f"{len(parts):,} middles of {sizes.sum():,} tokens, from {len(windows):,} windows. Nats a token:\n")
    print(f"| FIM rate | Left to right | {' | '.join(f'Middles, given {name}' for name in contexts)} |\n{'|---' * 5}|")
    totals = {}
    for rate, model in models.items():
        plain = np.concatenate(token_losses(model, [np.concatenate([start, ids]) for ids in windows], LENGTH))
        for name, rows in contexts.items():
            losses = token_losses(model, rows, LENGTH)
            totals[rate, name] = np.array([own[-size:].sum() for own, size in zip(losses, sizes, strict=True)])
        middles = (f"{totals[rate, name].sum() / sizes.sum():.3f}" for name in contexts)
        print(f"| {rate} | {plain.mean():.3f} | {' | '.join(middles)} |")
    for name in ("PSM", "SPM"):
        gains = totals[0, "the prefix"] - totals[0.5, name]
        error = gains.std() * np.sqrt(len(gains) * CUTS) / sizes.sum()  # A window's splits count as one sample.
        print(f"\n{name} gains {gains.sum() / sizes.sum():.3f} ± {error:.3f} over the model without FIM")


if __name__ == "__main__":
    main()
