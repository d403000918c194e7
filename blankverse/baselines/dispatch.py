"""A baseline's run: training it, opening it and exporting it."""

from pathlib import Path

from blankverse.baselines.export import TENSORS, write_network
from blankverse.baselines.ngram.arpa import write_arpa
from blankverse.baselines.ngram.model import Ngrams
from blankverse.baselines.settings import Baseline, is_baseline
from blankverse.baselines.word2vec.vectors import WordVectors
from blankverse.checkpoint.export import ExportResult, staged_export
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.checkpoint.trained import TrainedModel
from blankverse.errors import UserError
from blankverse.trainer.train import TrainResult

_ARPA, _TEXT, _BINARY = "model.arpa", "vectors.txt", "vectors.bin"


def train(baseline: Baseline) -> TrainResult:
    from blankverse.baselines.ngram import train as ngram
    from blankverse.baselines.word2vec import train as word2vec

    return (ngram if baseline.counts_ngrams else word2vec).train(baseline)


def has_ngrams(source: PretrainedModel) -> bool:
    return is_baseline(source.config) and Baseline.of(source.config).counts_ngrams


def load_ngrams(source: PretrainedModel) -> Ngrams:
    if not has_ngrams(source) or source.tokenizer is None:
        hint = " `blankverse neighbours` reads word vectors." if is_baseline(source.config) else ""
        raise UserError(f"{source.name} is a {source.config.objective.name} model, and not n-grams.{hint}")
    return Ngrams.from_arrays(source.arrays(), Baseline.of(source.config).settings.order, source.tokenizer)


def load_vectors(source: PretrainedModel) -> WordVectors:
    if not is_baseline(source.config) or has_ngrams(source) or source.tokenizer is None:
        raise UserError(f"{source.name} has no word vectors. Name a run of cbow or skipgram.")
    return WordVectors.from_arrays(source.arrays(), source.tokenizer)


def load_model(source: PretrainedModel) -> TrainedModel | Ngrams | WordVectors:
    if not is_baseline(source.config):
        return TrainedModel.from_pretrained(source)
    return load_ngrams(source) if has_ngrams(source) else load_vectors(source)


def has_own_format(source: PretrainedModel) -> bool:
    return is_baseline(source.config) or not source.config.model.is_transformer


def export(source: PretrainedModel, out: Path, *, overwrite: bool) -> ExportResult:
    """The tokenizer goes with it, since a reader must split and case its text in the same way."""
    assert source.tokenizer is not None
    with staged_export(out, source.name, overwrite=overwrite) as draft:
        source.tokenizer.write(draft)
        if not is_baseline(source.config):
            write_network(source, draft)
            return ExportResult(out, source.step, "plain tensors", (), None, (TENSORS,))
        if has_ngrams(source):
            write_arpa(load_ngrams(source), draft / _ARPA)
            return ExportResult(out, source.step, "ARPA", (), None, (_ARPA,))
        vectors = load_vectors(source)
        vectors.write(draft / _TEXT, binary=False)
        vectors.write(draft / _BINARY, binary=True)
        return ExportResult(out, source.step, "word2vec's text and binary formats", (), None, (_TEXT, _BINARY))
