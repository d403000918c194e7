"""Check that greedy decoding matches transformers, and compare tokens per second after compilation.

    python benchmarks/generation.py [MODEL ...] [--pairs 5] [--rows 1] [--new-tokens 64]

The two sides run alternately, in separate processes. Each trial is a whole text-to-text call.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache

from measuring import describe_machine, spread

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"]
STORY = (
    "It was late in the year, and the ships that had left in spring were coming home one by one. The harbour master "
    "stood on the quay every morning with his book, and he counted them. The children of the town ran along the wall, "
    "and their mothers waited at the windows. On the last day of November only one ship was still missing, and"
)

Generate = Callable[[list[str], int], list[list[int]]]


@cache
def ours(name: str) -> Generate:
    import blankverse

    model = blankverse.load(name)
    return lambda prompts, most: [one.token_ids for one in blankverse.generate(model, prompts, max_new_tokens=most)]


@cache
def theirs(name: str) -> Generate:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    is_paired = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if is_paired else transformers.AutoModelForCausalLM
    model, tokenizer = kind.from_pretrained(name, dtype=torch.float32), transformers.AutoTokenizer.from_pretrained(name)

    @torch.inference_mode()
    def generate(prompts: list[str], most: int) -> list[list[int]]:
        inputs = tokenizer(prompts, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=most, do_sample=False)
        ids = ids[:, 1 if is_paired else inputs["input_ids"].shape[1] :]
        tokenizer.batch_decode(ids)
        return ids.tolist()

    return generate


def timed(side: Callable[[str], Generate], name: str, prompts: list[str], most: int) -> tuple[list[list[int]], float]:
    generate, start = side(name), time.perf_counter()
    rows = generate(prompts, most)
    return rows, sum(map(len, rows)) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--new-tokens", type=int, default=64)
    arguments, context = parser.parse_args(), multiprocessing.get_context("spawn")
    print(describe_machine(("jax", "torch", "transformers")))
    print(
        "\n| Model | Rows | New tokens | The same | blankverse | transformers | Speed |\n|---|---|---|---|---|---|---|"
    )
    for name in arguments.models:
        prompt = f"Translate to German: {STORY}" if "t5" in name else STORY
        with ProcessPoolExecutor(1, context) as one, ProcessPoolExecutor(1, context) as other:
            for rows in arguments.rows:
                job = name, [prompt] * rows, arguments.new_tokens
                _, *pairs = [
                    [pool.submit(timed, side, *job).result() for pool, side in ((one, ours), (other, theirs))]
                    for _ in range(1 + arguments.pairs)
                ]
                same = all(a[0] == b[0] for a, b in pairs)
                speeds = (f"{statistics.median(speed for _, speed in side):.1f}" for side in zip(*pairs, strict=True))
                ratio = spread([a[1] / b[1] for a, b in pairs], "x")
                cells = [name, rows, len(pairs[0][0][0][0]), "yes" if same else "NO", *speeds, ratio]
                print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
