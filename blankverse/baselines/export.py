"""Export of the models for which transformers has no class."""

from pathlib import Path

from safetensors.numpy import save_file

from blankverse.baselines.dispatch import has_ngrams, load_ngrams, load_vectors
from blankverse.baselines.ngram.arpa import write_arpa
from blankverse.baselines.settings import is_baseline
from blankverse.checkpoint.export import ExportResult, list_averaged, staged_export
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.equivalence import describe_computation
from blankverse.models.parameters import AbstractModel
from blankverse.storage.files import json_bytes

FORMAT_VERSION = 1
_TENSORS, _SETTINGS = "weights.safetensors", "settings.json"
_ARPA = "model.arpa"
_TEXT_VECTORS, _BINARY_VECTORS = "vectors.txt", "vectors.bin"


def has_own_format(source: PretrainedModel) -> bool:
    return is_baseline(source.config) or not source.config.model.is_transformer


def export(source: PretrainedModel, out: Path, *, overwrite: bool) -> ExportResult:
    """Write a model in its own format, with the tokenizer, since a reader must split and case text the same way."""
    assert source.tokenizer is not None
    with staged_export(out, source.name, overwrite=overwrite) as staging:
        source.tokenizer.write(staging)
        if not is_baseline(source.config):
            _write_network(source, staging)
            return ExportResult(
                out,
                source.step,
                "plain tensors",
                (),
                None,
                (_TENSORS,),
                averaged=list_averaged(source),
                ema=source.is_ema,
            )
        if has_ngrams(source):
            write_arpa(load_ngrams(source), staging / _ARPA)
            return ExportResult(out, source.step, "ARPA", (), None, (_ARPA,))
        vectors = load_vectors(source)
        vectors.write(staging / _TEXT_VECTORS, binary=False)
        vectors.write(staging / _BINARY_VECTORS, binary=True)
        files = _TEXT_VECTORS, _BINARY_VECTORS
        return ExportResult(out, source.step, "word2vec's text and binary formats", (), None, files)


def _write_network(source: PretrainedModel, folder: Path) -> None:
    """Write the settings, and the parameters under their checkpoint names with no vocabulary padding."""
    objective, _, weights = source.open_complete()
    param_specs = AbstractModel(source.model).param_specs
    tensors = {
        name: weights.whole(name, param_specs[name], source.vocab_size)[: shape[0]]
        for name, shape in weights.shapes.items()
    }
    save_file(tensors, folder / _TENSORS)
    settings = objective.config.model_dump(mode="json", include={"objective"})
    settings["model"] = describe_computation(objective.config.model)
    (folder / _SETTINGS).write_bytes(json_bytes({"format_version": FORMAT_VERSION, **settings}))
