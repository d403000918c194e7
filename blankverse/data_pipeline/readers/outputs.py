"""Detection of blankverse's own outputs, so that a folder or a glob never turns them into training text."""

import re
from collections.abc import Callable

from blankverse.configs.schema import Config
from blankverse.storage.listing import InputFile

# For each kind of output folder: the paths that identify it, and its entries. A user's own files may be beside them.
_LAYOUTS = {
    "run.json config.yaml": (
        "run.json config.yaml metrics.jsonl events.jsonl checkpoints damaged rolled_back tensorboard stores "
        "judged scores.json predictions.jsonl finetune.json export"
    ),
    "job/config.yaml": "job",
    "results.json runs": "results.json",
    "config.json tokenizer_config.json": (
        "config.json generation_config.json blankverse.json README.md "
        "model.safetensors.index.json chat_template.jinja additional_chat_templates"
    ),
    "settings.json weights.safetensors": "settings.json",
    "vectors.txt vectors.bin": "vectors.txt",
    "vectors.json vectors.npy": "vectors.json texts.jsonl",
    "probe.json probe.svg": "probe.json",
}
_MARKERS = [(entries.split(), markers.split()) for markers, entries in _LAYOUTS.items()]
# Tokenizers, the cache, and the folder that the Weights & Biases logger makes.
_PATHS = re.compile(
    r"(^|/)(tokenizer\.(json|model)$|tokenizer_config\.json$|model\.arpa$|blankverse_manifest\.json$"
    r"|(tokenizers|stores|attention)/[0-9a-f]{24}(/|\.json$)|compiled/(xla_|.*-(cache|atime)$)|jobs/bv-[\w-]+/"
    r"|wandb/((offline-)?run-\d{8}_|latest-run/))"
)
# Reports, predictions and compiled programs, which the user names freely.
_SIGNATURES = re.compile(
    r'<!doctype html>\n.{,200}"default-src \'none\'; img-src data:; style-src \'unsafe-inline\'">\n<style>\nbody '
    r'|\{"prediction": |HloModule ',
    re.DOTALL,
)
_TOP_LEVEL_LINE = re.compile(r"^(?=[^\s#-])(?:(\w+)[\w.-]*:(?!\S))?", re.MULTILINE)
STUDY_KEYS = {"extends", "settings", "arms", "flops", "seeds", "tasks", "cross_tests"}
"""The top-level keys of a study file. A test keeps them equal to its schema, which is in a higher layer."""
_SECTIONS = {*Config.model_fields, *STUDY_KEYS}
_DISTINCTIVE_SECTIONS = {"extends", "arms", "data", "objective", "run", "train"}


def find_enclosing_output(file: InputFile, exists: Callable[[str], bool]) -> str | None:
    """Return the file's name, or that of a folder above it, if blankverse wrote that."""
    relative = "/".join(file.relative_parts)
    folder = file.name.removesuffix(relative)
    for entry in file.relative_parts:
        for entries, markers in _MARKERS:
            if entry in entries and all(exists(folder + marker) for marker in markers):
                return folder + entry
        folder += f"{entry}/"
    match = _PATHS.search(relative)
    if match is None:
        return None
    return file.name.removesuffix(relative) + relative[: match.end()] + relative[match.end() :].partition("/")[0]


def is_output_or_config(head: str) -> bool:
    """Return whether a file's first characters show a report, predictions, a compiled program, a config or a study."""
    if _SIGNATURES.match(head):
        return True
    keys = set(_TOP_LEVEL_LINE.findall(head.rpartition("\n")[0] or head))
    return keys <= _SECTIONS and bool(keys & _DISTINCTIVE_SECTIONS)
