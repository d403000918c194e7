"""Training and loading, dispatched on the kind of model."""

from blankverse.baselines.ngram.model import Ngrams
from blankverse.baselines.settings import Baseline, is_baseline
from blankverse.baselines.word2vec.vectors import WordVectors
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.checkpoint.trained import TrainedModel
from blankverse.errors import UserError
from blankverse.trainer.train import TrainResult


def train(baseline: Baseline) -> TrainResult:
    from blankverse.baselines.ngram import train as ngram
    from blankverse.baselines.word2vec import train as word2vec

    return (ngram if baseline.counts_ngrams else word2vec).train(baseline)


def has_ngrams(source: PretrainedModel) -> bool:
    return is_baseline(source.config) and Baseline.of(source.config).counts_ngrams


def load_ngrams(source: PretrainedModel) -> Ngrams:
    if not has_ngrams(source) or source.tokenizer is None:
        hint = " `blankverse neighbours` reads word vectors." if is_baseline(source.config) else ""
        raise UserError(f"{source.name} is a {source.config.objective.name} model, not an n-gram model.{hint}")
    return Ngrams.from_arrays(source.arrays(), Baseline.of(source.config).settings.order, source.tokenizer)


def load_vectors(source: PretrainedModel) -> WordVectors:
    if not is_baseline(source.config) or has_ngrams(source) or source.tokenizer is None:
        raise UserError(f"{source.name} has no word vectors. Name a run of cbow or skipgram.")
    return WordVectors.from_arrays(source.arrays(), source.tokenizer)


def load_model(source: PretrainedModel) -> TrainedModel | Ngrams | WordVectors:
    if not is_baseline(source.config):
        return TrainedModel.from_pretrained(source)
    return load_ngrams(source) if has_ngrams(source) else load_vectors(source)
