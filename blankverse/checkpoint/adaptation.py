"""Starting from a model of another stack or with another vocabulary: what `model.init_from` makes of its weights."""

import dataclasses
import logging
from typing import TYPE_CHECKING

import numpy as np

from blankverse.checkpoint.pretrained import PretrainedModel, get_param_specs
from blankverse.configs.model import ModelConfig
from blankverse.configs.stacks import STACK_SETTINGS
from blankverse.data_pipeline.tokenizers.correspondence import keeps_ids, match_tokens
from blankverse.data_pipeline.tokenizers.tokenizer import DECODER_START, SENTINEL, Tokenizer
from blankverse.errors import UserError
from blankverse.models.weights import Weights, swap_stack, top_module, unpadded_shapes
from blankverse.objectives.protocols import get_addends

if TYPE_CHECKING:
    from blankverse.objectives.device_half import DeviceHalf

logger = logging.getLogger(__name__)

_CROSS_ATTENTION_GAIN = 0.1
_ROWS_PER_UNKNOWN_TOKEN = 4
_CONVERSIONS = {
    "encoder": "Its layers now attend in both directions",
    "decoder": "Its layers now attend only to the left",
    "encoder-decoder": "Both stacks are copies of its layers, and cross-attention is a damped copy of self-attention",
}


def is_new_vocabulary(source: PretrainedModel, given: Tokenizer | None) -> bool:
    """Return whether the `data.tokenizer` that is given with a model replaces the model's own."""
    return given is not None and source.tokenizer is not None and given.fingerprint != source.tokenizer.fingerprint


def adapt_architecture(source: PretrainedModel, stack: str, given: Tokenizer | None) -> ModelConfig:
    """Return the architecture of a run that continues `source`. Only a decoder is converted to another `stack`."""
    model = source.config.model
    if model.stack == "decoder" and stack != "decoder":
        model = model.model_copy(update=STACK_SETTINGS.get(stack, {}))
    if given is not None and is_new_vocabulary(source, given):
        # RoBERTa's padding id may be a real token in the new vocabulary.
        skips_pad_id = model.position_skips_pad_id and keeps_ids(source.require_tokenizer(), given)
        model = model.model_copy(update={"min_vocab_size": None, "position_skips_pad_id": skips_pad_id})
    return model


def adapt_tokenizer(source: PretrainedModel, stack: str, given: Tokenizer | None) -> Tokenizer:
    """Return the tokenizer of a run that continues `source`, with those of its settings that still apply."""
    own = source.tokenizer or (given and given.with_settings(source.defaults))
    if own is None:
        raise UserError(f"model.init_from: {source.name} has no tokenizer. Name its own with data.tokenizer.")
    tokenizer = own
    if given is not None and is_new_vocabulary(source, given):
        # Chat templates and generation settings name the old tokens and their ids.
        tokenizer = given.with_settings({**own.settings, **given.settings}) if keeps_ids(own, given) else given
    was_decoder = source.config.model.stack == "decoder" and stack == "encoder-decoder"
    if was_decoder or own.decoder_start == "bos":
        tokenizer = tokenizer.with_special(["bos"]).with_settings({DECODER_START: "bos"})
    return tokenizer


def adapt_weights(
    source: PretrainedModel, model: "DeviceHalf", config: ModelConfig, tokenizer: Tokenizer, *, has_new_tokens: bool
) -> Weights:
    """Open the weights with which `model`, whose settings are `config`, starts from `source`, and log how."""
    is_converted = config.stack != source.config.model.stack
    if is_converted:
        logger.info(f"{source.name} is converted to model.stack={config.stack}. {_CONVERSIONS[config.stack]}")
    weights = _convert_stack(source, model, config) if is_converted else source.select_weights(model)
    if source.tokenizer is None or not (is_converted or has_new_tokens):
        return weights
    if has_new_tokens:
        matches = _match_vocabularies(source.tokenizer, tokenizer, source.vocab_size)
    else:
        size = config.vocab_size(len(tokenizer))
        matches = [[index] if index < source.vocab_size else [] for index in range(size)]
    if is_converted:
        _start_special_tokens(matches, source.tokenizer, tokenizer)
    tables = [name for name, spec in get_param_specs(model).items() if spec.axes[0] == "vocab"]
    return weights.with_vocabulary(tables, matches)


def _convert_stack(source: PretrainedModel, model: "DeviceHalf", config: ModelConfig) -> Weights:
    stored = source.select_weights(source.model).folded(get_addends(source.model))
    shapes = unpadded_shapes(get_param_specs(model), source.vocab_size)
    origins = {}
    for name in (name for name in shapes if top_module(name) in ("backbone", "head")):
        candidates = name, swap_stack(name), name.replace(".cross_attention", ".attention")
        if origin := next((one for one in candidates if stored.shapes.get(one) == shapes[name]), None):
            origins[name] = origin
    unused = (*(name for name in stored.shapes if name not in origins.values()), *stored.unused)
    weights = Weights({name: shapes[name] for name in origins}, lambda name, at: stored.read(origins[name], at), unused)
    if config.stack != "encoder-decoder":
        return weights
    return _damp_cross_attention(
        _normalize_memory(weights, config) if config.norm_position == "pre" else weights, config
    )


def _damp_cross_attention(weights: Weights, config: ModelConfig) -> Weights:
    """Scale down the output of each copied cross-attention, which at full strength undoes what the decoder knew.

    It is not zeroed, since Adafactor and LAMB move a tensor in proportion to its size.
    """
    norms = {"sandwich": "cross_attention_output_norm", "output": "cross_attention_norm"}
    last = f".{norms.get(config.norm_position, 'cross_attention.output')}."

    def read(name: str, layer: int | None) -> np.ndarray:
        if last not in name:
            return weights.read(name, layer)
        offset = float(config.zero_centered_norm and name.endswith(".scale"))
        return (weights.read(name, layer).astype(np.float32) + offset) * _CROSS_ATTENTION_GAIN - offset

    return dataclasses.replace(weights, read=read)


def _normalize_memory(weights: Weights, config: ModelConfig) -> Weights:
    """Give each copied cross-attention the inputs that its keys and values were trained on.

    Self-attention reads its layer's norm, and cross-attention the encoder's final norm, which has another scale. So the
    final norm is reset, and each layer's own is folded into the keys' and the values' projections.
    """
    offset = float(config.zero_centered_norm)

    def read(name: str, layer: int | None) -> np.ndarray:
        def get(name: str) -> np.ndarray:
            return weights.read(name, layer).astype(np.float32)

        if name.startswith("backbone.encoder.final_norm."):
            return np.full(weights.shapes[name], 1 - offset if name.endswith(".scale") else 0, np.float32)
        group, _, inner = name.partition(".cross_attention.")
        norm, is_projection = f"{group}.attention_norm", inner.startswith(("key.", "value."))
        if is_projection and name.endswith(".kernel"):
            return (offset + get(f"{norm}.scale"))[:, None] * get(name)
        if is_projection and f"{norm}.bias" in weights.shapes:
            return get(name) + get(f"{norm}.bias") @ get(name.replace(".bias", ".kernel"))
        return weights.read(name, layer)

    return dataclasses.replace(weights, read=read)


def _start_special_tokens(matches: list[list[int]], old: Tokenizer, new: Tokenizer) -> None:
    """Start a new CLS and SEP from BOS and EOS, and new sentinels from an ellipsis, which a decoder knows."""
    for role, counterpart in {"cls": "bos", "sep": "eos"}.items():
        index, origin = new.find(role), old.find(counterpart)
        if index is not None and origin is not None and old.find(role) is None:
            matches[index] = [origin]
    ellipsis, rng = old.encode(" ...").tolist(), np.random.default_rng(0)
    for text, index in new.special.items():
        if SENTINEL.fullmatch(text) and text not in old.special:
            # A quarter of each is a random token, which tells them apart.
            matches[index] = [*ellipsis * 3, *rng.choice(old.ordinary_ids, len(ellipsis)).tolist()]


def _match_vocabularies(old: Tokenizer, new: Tokenizer, rows: int) -> list[list[int]]:
    """Return the old rows whose mean starts each new row."""
    matches = [[index for index in ids if index < rows] for ids in match_tokens(old, new)]
    unmatched, shared, joined = np.bincount([min(len(ids), 2) for ids in matches], minlength=3)
    logger.info(
        f"New vocabulary: {shared:,} tokens keep an old token's row, {joined:,} start from the mean of their pieces, "
        f"and {unmatched:,} have no counterpart"
    )
    # At the mean of all rows, the tokens of a new script would look alike. A few rows each keep them apart, and no
    # new logit exceeds the largest old one.
    rng = np.random.default_rng(0)
    for index in new.ordinary_ids.tolist():
        matches[index] = matches[index] or rng.choice(old.ordinary_ids, _ROWS_PER_UNKNOWN_TOKEN).tolist()
    return matches
