"""Chooses the generator for a model."""

import pkgutil
import weakref
from collections.abc import Callable
from typing import Any

from blankverse import plugins
from blankverse.checkpoint.trained import TrainedModel
from blankverse.errors import UserError
from blankverse.inference.autoregressive import AutoregressiveGenerator
from blankverse.inference.block_diffusion import BlockDiffusionGenerator
from blankverse.inference.mask_filling import MaskFillingGenerator
from blankverse.inference.request import Generation, Precision
from blankverse.objectives.protocols import get_block_size, get_labels
from blankverse.trainer.compilation_cache import use_compilation_cache

_generators = weakref.WeakKeyDictionary[TrainedModel, dict[Precision, Callable[..., list[Generation]]]]()


def generator_for(trained: TrainedModel, dtype: Precision) -> Callable[..., list[Generation]]:
    """Return a model's generator, which is cached for the model's lifetime so that a second call compiles nothing."""
    by_dtype = _generators.setdefault(trained, {})
    if dtype not in by_dtype:
        use_compilation_cache(None)
        by_dtype[dtype] = make_generator(trained, dtype)
    return by_dtype[dtype]


def make_generator(trained: TrainedModel, dtype: Precision) -> Any:
    if get_labels(trained.pretrained.model):
        raise UserError(
            f"{trained.pretrained.name} was fine-tuned to {trained.config.objective.name} and writes no text. "
            "`blankverse eval --predictions FILE` gives its predictions."
        )
    stack = trained.config.model.stack
    if stack in plugins.STACKS:
        return pkgutil.resolve_name(plugins.STACKS[stack].generator)(trained, dtype)
    if get_block_size(trained.pretrained.model):
        return BlockDiffusionGenerator(trained, dtype)
    return (MaskFillingGenerator if stack == "encoder" else AutoregressiveGenerator)(trained, dtype)
