"""Measure the peak memory of importing and exporting a model with the shape of Llama 3.2 1B and random weights.

    python benchmarks/export_memory.py [--scratch DIR]

It needs 8 GB of disk.
"""

import argparse
import json
import tempfile
from pathlib import Path

from measuring import describe_machine, run

MODEL = {"width": 2048, "layers": 16, "heads": 32, "kv_heads": 8, "ffn_width": 8192, "tied_head": "true"}
VOCAB_SIZE = 128_256


def write_source(folder: Path) -> None:
    import numpy as np

    import blankverse
    from blankverse.data_pipeline.tokenizers.trainer import train_tokenizer
    from blankverse.huggingface.families import select_family
    from blankverse.huggingface.writer import write_model, write_tokenizer
    from blankverse.models.parameters import AbstractModel
    from blankverse.models.weights import Weights, unpadded_shapes
    from blankverse.objectives.registry import Objective

    config = blankverse.load_config("llama-tiny", [f"model.{key}={value}" for key, value in MODEL.items()])
    model, tokenizer = config.sized_model(), train_tokenizer([str(json.__doc__)], 400, [], kind="byte-bpe")
    shapes = unpadded_shapes(AbstractModel(Objective.of(config).device_half(VOCAB_SIZE)).param_specs, VOCAB_SIZE)
    rng = np.random.default_rng(0)
    weights = Weights(shapes, lambda name, layer: rng.random(shapes[name][layer is not None :], np.float32))
    write_model(folder, select_family(model, "causal-lm", tokenizer), model, weights, tokenizer, dtype="bfloat16")
    write_tokenizer(folder, tokenizer, ((), ()), model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scratch", help="where to put the model and its export")
    parser.add_argument("--write-source", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.write_source:  # In a process of its own, since a child's peak memory starts from its parent's.
        write_source(arguments.write_source)
        return
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        (source := Path(folder, "source")).mkdir()
        run(__file__, "--write-source", str(source))
        _, peak = run("-m", "blankverse", "export", str(source), "--out", f"{folder}/out", "--no-verify")
        size = sum(path.stat().st_size for path in Path(folder, "out").glob("*.safetensors"))
    print(describe_machine())
    print(f"Exported weights: {size / 1e9:.2f} GB. Peak memory: {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
