"""The tokenizer of an export, as `tokenizer.json`.

The files name the generic tokenizer class. A family's own class would keep the vocabulary but rebuild the
normalizer and pre-tokenizer of the published model, and so give different ids.
"""

import json
import re
from typing import Any

import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers, processors

from blankverse.data_pipeline.tokenizers.json_model import JsonTokenizer
from blankverse.data_pipeline.tokenizers.sentencepiece_model import SentencePieceTokenizer
from blankverse.data_pipeline.tokenizers.tokenizer import DECODER_START, ROLES, Framing, Template, Tokenizer
from blankverse.huggingface.inheritance import BASE_MODEL
from blankverse.huggingface.sentencepiece import convert_sentencepiece

_INTERNAL_SETTINGS = ("stop_token_ids", BASE_MODEL, DECODER_START)
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def convert_tokenizer(tokenizer: Tokenizer, framing: Framing) -> tokenizers.Tokenizer:
    """Return a pipeline that adds `framing` to a text. One that already does keeps its rules for pairs and offsets."""
    if isinstance(tokenizer, SentencePieceTokenizer):
        converted = convert_sentencepiece(tokenizer)
    else:
        assert isinstance(tokenizer, JsonTokenizer)
        converted = tokenizer.pipeline()
        if tokenizer.frames_as(framing):
            return converted
    single, pair = (tokenizer.template(framing, is_pair=is_pair) for is_pair in (False, True))
    special = [(text, tokenizer.special[text]) for text in dict.fromkeys(text for text, _ in pair if text)]
    converted.post_processor = processors.TemplateProcessing(_format_template(single), _format_template(pair), special)
    return converted


def _format_template(template: Template) -> list[str]:
    texts = iter(("$A", "$B"))
    return [f"{part or next(texts)}:{kind}" for part, kind in template]


def build_tokenizer_config(tokenizer: Tokenizer, max_length: int | None, *, token_types: bool) -> dict[str, Any]:
    """Return the content of tokenizer_config.json."""
    if isinstance(tokenizer, JsonTokenizer):
        own = tokenizer.roles
    else:
        own = {role: text for role in ROLES if (text := tokenizer.special_text(role))}
    options = {key: value for key, value in tokenizer.settings.items() if key not in _INTERNAL_SETTINGS}
    named = {key: options.pop(key) for key in list(options) if key.endswith("_token")}
    named |= {f"{role}_token": text for role, text in own.items()}
    roles = {f"{role}_token": named.pop(f"{role}_token", None) for role in ROLES}
    type_inputs = ["token_type_ids"] if token_types else []
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **roles,
        "additional_special_tokens": [text for text in tokenizer.special if text not in roles.values()],
        "model_input_names": ["input_ids", *type_inputs, "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **options,
        "model_max_length": max_length,
    }
    if named:
        config["extra_special_tokens"] = named
    # transformers 4 would otherwise turn this off in the pipeline.
    if isinstance(tokenizer, JsonTokenizer) and getattr(tokenizer.pipeline().pre_tokenizer, "add_prefix_space", False):
        config["add_prefix_space"] = True
    return config


def apply_qwen2_rules(tokenizer: Tokenizer) -> Tokenizer | None:
    """Return the tokenizer that transformers 5 builds from this one in a Qwen2 folder, whatever class it names.

    The result is the same object if it already has those rules, and None if its vocabulary is not byte-level.
    """
    if not isinstance(tokenizer, JsonTokenizer) or not tokenizer.is_byte_level():
        return None
    pipeline = tokenizer.pipeline()
    pipeline.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    rebuilt = JsonTokenizer(pipeline.to_str(), tokenizer.roles, tokenizer.settings)
    return tokenizer if _describe_rules(rebuilt) == _describe_rules(tokenizer) else rebuilt


def _describe_rules(tokenizer: JsonTokenizer) -> str:
    described = json.loads(tokenizer.text)
    return re.sub(r', "trim_offsets": \w+', "", json.dumps([described["normalizer"], described["pre_tokenizer"]]))
