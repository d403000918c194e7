"""A tokenizer from a file, a folder, the hub or a run's record."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from blankverse.data_pipeline.tokenizers.json_model import JsonTokenizer, special_token
from blankverse.data_pipeline.tokenizers.sentencepiece_model import SentencePieceTokenizer
from blankverse.data_pipeline.tokenizers.tokenizer import ROLES, Tokenizer
from blankverse.errors import UserError
from blankverse.files import read_json
from blankverse.hub import Repository

_VOCABULARIES = ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.txt", "vocab.json")
_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json")
_OTHERS = ("merges.txt", "chat_template.jinja", "generation_config.json", "config.json")
_HANDED_ON = ("chat_template", "clean_up_tokenization_spaces", "padding_side", "stop_token_ids")

# What these families' tokenizer classes assume, and their files therefore leave unsaid.
_END = "<|endoftext|>"
_FAMILY_ROLES = {
    "albert": {"bos": "[CLS]", "eos": "[SEP]"},
    "roberta": {"cls": "<s>", "sep": "</s>"},
    "gpt2": {"bos": _END, "unk": _END},
}


def tokenizer_from_json(stored: Mapping[str, Any]) -> Tokenizer:
    if "sentencepiece" in stored:
        return SentencePieceTokenizer(base64.b64decode(stored["sentencepiece"]))
    return JsonTokenizer(stored["json"], stored["roles"], stored["settings"])


def read_tokenizer(name: str | Path) -> Tokenizer:
    """The tokenizer that `data.tokenizer` names."""
    path = Path(name).expanduser()
    try:
        if path.is_file() or path.suffix.lower() in (".model", ".json"):
            if path.suffix.lower() != ".json":
                return _sentencepiece(path)
            beside = Repository(str(path.parent)).fetch([*_SETTINGS, *_OTHERS]) if path.name == "tokenizer.json" else {}
            return _json(beside | {"tokenizer.json": path})
        tokenizer = find_tokenizer(Repository(str(name)))
        if tokenizer is None:
            raise UserError(f"{name} holds none of {', '.join(_VOCABULARIES)}.")
    except UserError as error:
        raise UserError(f"data.tokenizer: {error} Or leave data.tokenizer out to train one.") from None
    return tokenizer


def find_tokenizer(repository: Repository) -> Tokenizer | None:
    files = repository.fetch([*_VOCABULARIES, *_SETTINGS, *_OTHERS])
    best = next((name for name in _VOCABULARIES if name in files), None)
    if best is None:
        return None
    return _sentencepiece(files[best]) if best.endswith(".model") else _json(files)


def _sentencepiece(path: Path) -> Tokenizer:
    try:
        tokenizer = SentencePieceTokenizer(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except (DecodeError, RuntimeError):
        tokenizer = None
    if not tokenizer:
        raise UserError(f"{path} is not a SentencePiece model. Name one, or a tokenizer.json.")
    return tokenizer


def _json(files: Mapping[str, Path]) -> Tokenizer:
    def content(name: str) -> dict[str, Any]:
        return read_json(files[name]) if name in files else {}

    settings = {key: value for name in _SETTINGS for key, value in content(name).items()}
    if "chat_template.jinja" in files:
        settings["chat_template"] = files["chat_template.jinja"].read_text("utf-8", "replace")
    if isinstance(stops := content("generation_config.json").get("eos_token_id"), list):
        settings["stop_token_ids"] = stops
    pipeline = _pipeline(files, settings)
    roles = _roles(pipeline, settings, content("config.json"))
    marked = {token.content for token in pipeline.get_added_tokens_decoder().values() if token.special}
    unmarked = [text for text in dict.fromkeys(roles.values()) if text not in marked]
    pipeline.add_special_tokens([special_token(text, stands_for_words=text == roles.get("mask")) for text in unmarked])
    # In some T5 files a prompt's sentinel leaves the space before it as a token, which training never shows.
    sentinels = sorted(text for text in marked if text.startswith("<extra_id_"))
    pipeline.add_special_tokens([special_token(text, stands_for_words=True) for text in sentinels])
    return JsonTokenizer.prepared(pipeline, roles, {key: settings[key] for key in _HANDED_ON if key in settings})


def _pipeline(files: Mapping[str, Path], settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    name = next(name for name in _VOCABULARIES if name in files)
    try:
        if name == "tokenizer.json":
            return tokenizers.Tokenizer.from_str(files[name].read_text("utf-8-sig"))
        # Older models ship only a vocabulary, and leave the rest to their family's class.
        if name == "vocab.txt":
            rules = {"lowercase": settings.get("do_lower_case", True), "strip_accents": settings.get("strip_accents")}
            built = tokenizers.BertWordPieceTokenizer(str(files[name]), **rules)
        else:
            paths = str(files[name]), str(files[name].with_name("merges.txt"))
            built = tokenizers.ByteLevelBPETokenizer(*paths, add_prefix_space=bool(settings.get("add_prefix_space")))
        return tokenizers.Tokenizer.from_str(built.to_str())
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"cannot read {files[name]} as a tokenizer ({error}). Mend it, or fetch it again.") from None


def _roles(pipeline: tokenizers.Tokenizer, settings: Mapping[str, Any], model: Mapping[str, Any]) -> dict[str, str]:
    """A role's token is the one that the files name, or else the one that the family or custom would."""
    special = {token.content for token in pipeline.get_added_tokens_decoder().values() if token.special}
    assumed, roles = _FAMILY_ROLES.get(str(model.get("model_type")), {}), {}
    assumes_nothing = settings.get("tokenizer_class") in ("PreTrainedTokenizerFast", "TokenizersBackend")
    for role, spellings in ROLES.items():
        candidates = [assumed[role], *spellings] if role in assumed else spellings
        # Without a file that marks them, special tokens are known only by being in the vocabulary.
        usual = (
            text for text in candidates if text in special or (not special and pipeline.token_to_id(text) is not None)
        )
        named = settings.get(f"{role}_token", None if assumes_nothing else next(usual, None))
        named = named.get("content") if isinstance(named, dict) else named
        if isinstance(named, str) and named:
            roles[role] = named
    return roles
