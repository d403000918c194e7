"""Loading a tokenizer from a file, a folder, the Hugging Face Hub or a run's metadata."""

import base64
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from google.protobuf.message import DecodeError

from blankverse.data_pipeline.tokenizers.json_model import JsonTokenizer, special_token
from blankverse.data_pipeline.tokenizers.sentencepiece_model import SentencePieceTokenizer
from blankverse.data_pipeline.tokenizers.tokenizer import ROLES, SENTINEL, Tokenizer, sentinel
from blankverse.errors import UserError
from blankverse.storage.files import read_json
from blankverse.storage.hub import Repository

_VOCABULARY_FILES = ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.txt", "vocab.json")
_SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")
_OTHER_FILES = ("merges.txt", "added_tokens.json", "chat_template.jinja", "generation_config.json", "config.json")
_NAMED_TEMPLATES = "additional_chat_templates"
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
# The options of every tokenizer class in transformers. A family's own options are already part of the pipeline.
_EXPORTED_OPTIONS = (
    "chat_control_tokens",
    "chat_template",
    "clean_up_tokenization_spaces",
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
    "model_max_length",
    "padding_side",
    "response_schema",
    "response_template",
    "sanitize_control_tokens",
    "split_special_tokens",
    "stop_token_ids",
    "truncation_side",
)

# The defaults of these families' tokenizer classes, which their files therefore omit.
_END = "<|endoftext|>"
_FAMILY_ROLES = {
    "albert": {"bos": "[CLS]", "eos": "[SEP]"},
    "roberta": {"cls": "<s>", "sep": "</s>"},
    "xlm-roberta": {"cls": "<s>", "sep": "</s>"},
    "gpt2": {"bos": _END, "unk": _END},
}
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def tokenizer_from_json(stored: Mapping[str, Any]) -> Tokenizer:
    if "sentencepiece" in stored:
        model = base64.b64decode(stored["sentencepiece"])
        return SentencePieceTokenizer(model).with_settings(stored.get("settings", {}))
    return JsonTokenizer(stored["json"], stored["roles"], stored["settings"])


def read_tokenizer(name: str | Path, option: str = "data.tokenizer") -> Tokenizer:
    """Load a tokenizer by path or hub name. `option` is the setting or flag to name in an error."""
    path = Path(name).expanduser()
    try:
        if path.is_file() or path.suffix.lower() in (".model", ".json"):
            if path.suffix.lower() != ".json":
                return _read_sentencepiece(path)
            siblings = _fetch(Repository(str(path.parent))) if path.name == "tokenizer.json" else {}
            return _read_json_tokenizer(siblings | {"tokenizer.json": path})
        tokenizer = find_tokenizer(Repository(str(name)))
        if tokenizer is None:
            raise UserError(f"{name} holds none of {', '.join(_VOCABULARY_FILES)}.")
    except UserError as error:
        raise UserError(f"{option}: {error} `blankverse tokenizer train` makes one.") from None
    return tokenizer


def _fetch(repository: Repository) -> dict[str, Path]:
    return repository.fetch(
        [*_VOCABULARY_FILES, *_SETTINGS_FILES, *_OTHER_FILES], patterns=[f"{_NAMED_TEMPLATES}/*.jinja"]
    )


def find_tokenizer(repository: Repository) -> Tokenizer | None:
    """Load a repository's tokenizer, or return None if it has none."""
    files = _fetch(repository)
    best = next((name for name in _VOCABULARY_FILES if name in files), None)
    if best is None:
        return None
    if not best.endswith(".model"):
        return _read_json_tokenizer(files)
    tokenizer, settings = _read_sentencepiece(files[best]), _read_settings(files)
    added = [token.content for index, token in _added_tokens(files, settings) if index >= len(tokenizer)]
    # T5's sentinels are the exception: span corruption appends them under the same ids.
    adds_tokens = not all(map(SENTINEL.fullmatch, added))
    if adds_tokens or settings.get("do_lower_case", _read_optional(files, "config.json").get("model_type") == "albert"):
        raise UserError(
            f"{repository.name} has tokens or rules beyond its {best}, and no tokenizer.json. "
            "Load its tokenizer with transformers and save it with save_pretrained, which writes one."
        )
    return tokenizer.with_settings(_exported_settings(settings))


def _read_sentencepiece(path: Path) -> Tokenizer:
    try:
        tokenizer = SentencePieceTokenizer(path.read_bytes()).with_plain_sentinels()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except (DecodeError, RuntimeError):
        tokenizer = None
    if not tokenizer:
        raise UserError(f"{path} is not a SentencePiece model. Name one, or a tokenizer.json.")
    return tokenizer


def _read_optional(files: Mapping[str, Path], name: str) -> dict[str, Any]:
    return read_json(files[name]) if name in files else {}


def _read_settings(files: Mapping[str, Path]) -> dict[str, Any]:
    settings = {key: value for name in _SETTINGS_FILES for key, value in _read_optional(files, name).items()}
    paths = {"default": files["chat_template.jinja"]} if "chat_template.jinja" in files else {}
    paths |= {path.stem: path for name, path in files.items() if name.startswith(_NAMED_TEMPLATES)}
    templates = [{"name": name, "template": path.read_text("utf-8", "replace")} for name, path in paths.items()]
    if templates:
        settings["chat_template"] = templates[0]["template"] if list(paths) == ["default"] else templates
    generation = _read_optional(files, "generation_config.json" if "generation_config.json" in files else "config.json")
    if (stops := generation.get("eos_token_id")) is not None:
        settings["stop_token_ids"] = stops if isinstance(stops, list) else [stops]
    if "LlamaTokenizer" in str(settings.get("tokenizer_class")):
        settings.setdefault("padding_side", "left")  # The default of that class, and not of the generic one.
    return settings


def _token_text(token: Any) -> str | None:
    """Return a token's text. Files store a token either as a string or as an object with options."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the tokens that a chat template can use by name, such as `eot_token`."""
    extra = settings.get("extra_special_tokens")
    named = {**settings, **(extra if isinstance(extra, dict) else {})}
    return {key: text for key, token in named.items() if key.endswith("_token") and (text := _token_text(token))}


def _listed_tokens(settings: Mapping[str, Any]) -> list[str]:
    lists = (settings.get(key) for key in ("additional_special_tokens", "extra_special_tokens"))
    tokens = (token for listed in lists if isinstance(listed, list) for token in listed)
    return [*filter(None, map(_token_text, tokens)), *_named_tokens(settings).values()]


def _exported_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: settings[key] for key in _EXPORTED_OPTIONS if key in settings} | _named_tokens(settings)


def _added_tokens(files: Mapping[str, Path], settings: Mapping[str, Any]) -> list[tuple[int, tokenizers.AddedToken]]:
    """Return the tokens that the files add to the vocabulary, sorted by id."""
    try:
        added = {int(index): {"content": text} for text, index in _read_optional(files, "added_tokens.json").items()}
        added |= {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
        flags = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
        return [
            (index, tokenizers.AddedToken(**{key: token[key] for key in flags if key in token}))
            for index, token in sorted(added.items())
        ]
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"cannot read the tokenizer's added tokens ({error}). Download it again.") from None


def _read_json_tokenizer(files: Mapping[str, Path]) -> Tokenizer:
    settings, model = _read_settings(files), _read_optional(files, "config.json")
    pipeline = _read_pipeline(files, settings)
    if settings.get("tokenizer_class") not in _GENERIC_CLASSES:
        _apply_class_options(pipeline, settings)
    roles = _find_roles(pipeline, settings, model)
    for index, token in _added_tokens(files, settings):
        if pipeline.token_to_id(token.content) is None and f"▁{pipeline.id_to_token(index)}" != token.content:
            (pipeline.add_special_tokens if token.special else pipeline.add_tokens)([token])
            if pipeline.token_to_id(token.content) != index:
                raise UserError(f"the tokenizer's token {token.content} cannot have id {index}. Download it again.")
    if "tokenizer.json" not in files and model.get("model_type") == "roberta" and {"sep", "cls"} <= roles.keys():
        ends = ((roles[role], pipeline.token_to_id(roles[role])) for role in ("sep", "cls"))
        pipeline.post_processor = tokenizers.processors.RobertaProcessing(*ends, add_prefix_space=False)
    marked = {token.content for token in pipeline.get_added_tokens_decoder().values() if token.special}
    unmarked = [text for text in dict.fromkeys(roles.values()) if text not in marked]
    pipeline.add_special_tokens([special_token(text, stands_for_words=text == roles.get("mask")) for text in unmarked])
    added = {token.content for token in pipeline.get_added_tokens_decoder().values()}
    listed = [text for text in _listed_tokens(settings) if text not in added and pipeline.token_to_id(text) is not None]
    pipeline.add_special_tokens([special_token(text, stands_for_words=False) for text in listed])
    # In some T5 files a prompt's sentinel leaves the space before it as a token, which never occurs in training.
    sentinels = sorted(filter(SENTINEL.fullmatch, marked))
    pipeline.add_special_tokens([special_token(text, stands_for_words=True) for text in sentinels])
    return JsonTokenizer.from_pipeline(pipeline, roles, _exported_settings(settings))


def _apply_class_options(pipeline: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    """Apply the options of tokenizer_config.json that override tokenizer.json in a family's tokenizer class."""
    if isinstance(pipeline.normalizer, tokenizers.normalizers.BertNormalizer):
        for key, attribute in _BERT_OPTIONS.items():
            if isinstance(settings.get(key), bool):
                setattr(pipeline.normalizer, attribute, settings[key])
    if isinstance(pipeline.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel) and "add_prefix_space" in settings:
        pipeline.pre_tokenizer.add_prefix_space = bool(settings["add_prefix_space"])


def _read_pipeline(files: Mapping[str, Path], settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    name = next(name for name in _VOCABULARY_FILES if name in files)
    try:
        if name == "tokenizer.json":
            return _parse_with_plain_sentinels(files[name].read_text("utf-8-sig"))
        # Older models ship only a vocabulary, and leave the rest to their family's class.
        if name == "vocab.txt":
            rules = {"lowercase": settings.get("do_lower_case", True), "strip_accents": settings.get("strip_accents")}
            built = tokenizers.BertWordPieceTokenizer(str(files[name]), **rules)
        else:
            paths = str(files[name]), str(files[name].with_name("merges.txt"))
            built = tokenizers.ByteLevelBPETokenizer(*paths, add_prefix_space=bool(settings.get("add_prefix_space")))
        return tokenizers.Tokenizer.from_str(built.to_str())
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"cannot read {files[name]} as a tokenizer ({error}). Fix it, or download it again.") from None


def _parse_with_plain_sentinels(text: str) -> tokenizers.Tokenizer:
    """Parse a tokenizer.json. mT5's sentinels, which are ordinary pieces that begin with a space, become special."""
    spaced = re.compile(rf'"(?:▁|\\u2581)({SENTINEL.pattern})"')
    sentinels = [] if f'"{sentinel(0)}"' in text else sorted(set(spaced.findall(text)))
    pipeline = tokenizers.Tokenizer.from_str(spaced.sub(r'"\1"', text) if sentinels else text)
    pipeline.add_special_tokens([special_token(one, stands_for_words=True) for one in sentinels])
    return pipeline


def _find_roles(
    pipeline: tokenizers.Tokenizer, settings: Mapping[str, Any], model: Mapping[str, Any]
) -> dict[str, str]:
    """Return each role's token: the one that the files name, or else the family's or the conventional one."""
    special = {token.content for token in pipeline.get_added_tokens_decoder().values() if token.special}
    assumed = _FAMILY_ROLES.get(str(model.get("model_type")), {})
    roles = {}
    assumes_nothing = settings.get("tokenizer_class") in _GENERIC_CLASSES
    for role, conventional in ROLES.items():
        candidates = [assumed[role], *conventional] if role in assumed else conventional
        # Without a file that marks them, special tokens are known only by being in the vocabulary.
        usual = (
            text for text in candidates if text in special or (not special and pipeline.token_to_id(text) is not None)
        )
        if named := _token_text(settings.get(f"{role}_token", None if assumes_nothing else next(usual, None))):
            roles[role] = named
    return roles
