"""The generator that fits a model. It lives as long as the model does, so a second call compiles nothing."""

import weakref

from blankverse.baselines.ngram.model import Ngrams
from blankverse.baselines.uncached import UncachedGenerator
from blankverse.baselines.word2vec.vectors import WordVectors
from blankverse.checkpoint.trained import TrainedModel
from blankverse.errors import UserError
from blankverse.inference.autoregressive import AutoregressiveGenerator
from blankverse.inference.generator import TransformerGenerator
from blankverse.inference.mask_filling import MaskFillingGenerator
from blankverse.inference.request import Precision
from blankverse.objectives.protocols import get_labels
from blankverse.trainer.compilation_cache import use_compilation_cache

_generators = weakref.WeakKeyDictionary[TrainedModel, dict[Precision, TransformerGenerator | UncachedGenerator]]()


def generator_for(
    trained: TrainedModel | Ngrams | WordVectors, dtype: Precision
) -> TransformerGenerator | UncachedGenerator:
    if isinstance(trained, WordVectors):
        raise UserError("word vectors write no text. `blankverse neighbours` gives the words that are near one.")
    if isinstance(trained, Ngrams):
        return UncachedGenerator.of_ngrams(trained)
    if get_labels(trained.pretrained.model):
        raise UserError(
            f"{trained.pretrained.name} was fine-tuned to {trained.config.objective.name}, and writes no text. "
            "`blankverse eval --predictions FILE` gives its answers."
        )
    own = _generators.setdefault(trained, {})
    if dtype not in own:
        use_compilation_cache(None)
        model = trained.config.model
        transformer = MaskFillingGenerator if model.stack == "encoder" else AutoregressiveGenerator
        own[dtype] = (transformer if model.is_transformer else UncachedGenerator.of_network)(trained, dtype)
    return own[dtype]
