"""The generator that fits a model. It lives as long as the model does, so a second call compiles nothing."""

import weakref

from blankverse.errors import UserError
from blankverse.inference.all_at_once import AllAtOnce
from blankverse.inference.generator import Generator
from blankverse.inference.left_to_right import LeftToRight
from blankverse.inference.request import Precision
from blankverse.objectives.registry import Objective
from blankverse.trainer.start import use_compilation_cache
from blankverse.trainer.trained import TrainedModel

_generators = weakref.WeakKeyDictionary[TrainedModel, dict[Precision, Generator]]()


def generator_for(trained: TrainedModel, dtype: Precision) -> Generator:
    if Objective.of(trained.config).device_half(trained.vocab_size).labels:
        raise UserError(
            f"{trained.source.name} was fine-tuned to {trained.config.objective.name}, and writes no text. "
            "`blankverse eval --predictions FILE` gives its answers."
        )
    own = _generators.setdefault(trained, {})
    if dtype not in own:
        use_compilation_cache(None)
        own[dtype] = (AllAtOnce if trained.config.model.stack == "encoder" else LeftToRight)(trained, dtype)
    return own[dtype]
