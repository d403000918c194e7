"""Reading a Hugging Face model: JSON and safetensors only, so nothing in it is ever run."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from blankverse.configs.model import ModelConfig
from blankverse.configs.validation import validate
from blankverse.data_pipeline.tokenizers.loader import find_tokenizer
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.errors import UserError
from blankverse.huggingface.families import TASK_FAMILIES, find_family
from blankverse.huggingface.families.family import Family, Json
from blankverse.huggingface.inheritance import BASE_MODEL
from blankverse.huggingface.tensor_files import FLOATS, Stored, list_tensors
from blankverse.huggingface.tokenizer import as_qwen2_reads
from blankverse.huggingface.weight_mapping import Entry, entries, run_backward
from blankverse.models.weights import Shapes, Weights, top_module
from blankverse.storage.files import read_json
from blankverse.storage.hub import Repository

logger = logging.getLogger(__name__)

_OLD_NORM_NAMES = {".weight": ".gamma", ".bias": ".beta"}
# Constants that older releases saved with the weights.
_BUFFERS = re.compile(r"\.(attn\.(masked_)?bias|inv_freq|position_ids)$")
_NEVER_READ = "EncDecAttention.relative_attention_bias"
_FINE_TUNED = re.compile("Classification|QuestionAnswering|MultipleChoice")
_IN_A_LAYER = re.compile(r"(^|\.)(layer|layers|h|block|albert_layer_groups)\.\d+\.")


@dataclass(frozen=True)
class HFCheckpoint:
    repository: Repository
    family: Family
    model: ModelConfig
    tensors: Mapping[str, Stored]
    config: Json

    @classmethod
    def open(cls, name: str) -> "HFCheckpoint":
        repository = Repository(name)
        path = repository.fetch(["config.json"]).get("config.json")
        if path is None:
            raise UserError(f"{name} is neither a run nor a Hugging Face model: it has no config.json. Check the name.")
        config = read_json(path)
        _read_config(name, config, {})  # Refused before the weights are downloaded.
        tensors = list_tensors(repository)
        return cls(repository, *_read_config(name, config, tensors), tensors, config)

    @property
    def objective(self) -> str | None:
        """That of its second head, if it was saved as a class that uses one."""
        is_used = self.family.architecture in str(self.config.get("architectures"))
        return self.family.second_head.objective if self.family.second_head and is_used else None

    def as_class_for(self, task: str | None) -> "HFCheckpoint":
        """With the head of that task, if it is one of fine-tuning."""
        own = (one for one in TASK_FAMILIES if (one.model_type, one.task) == (self.family.model_type, task))
        return dataclasses.replace(self, family=next(own, self.family))

    def tokenizer(self, defaults: Json) -> Tokenizer | None:
        """Return its tokenizer, if it has one, with the model's `defaults` among its settings."""
        if (tokenizer := find_tokenizer(self.repository)) is None:
            return None
        if self.family.model_type == "qwen2":
            tokenizer = as_qwen2_reads(tokenizer) or tokenizer
        start = defaults[BASE_MODEL]["generation"].get("decoder_start_token_id")
        for given in (self.config.get("decoder_start_token_id"), start):
            if self.model.stack == "encoder-decoder" and given not in (None, tokenizer.find("pad")):
                raise UserError(
                    f"cannot import {self.repository.name}: it sets decoder_start_token_id={given}, and blankverse "
                    f"starts a decoder with the tokenizer's padding token ({tokenizer.find('pad')}). Use another model."
                )
        return tokenizer.with_settings(defaults)

    def weights(self, wanted: Shapes) -> Weights:
        """The wanted modules that the files hold. A head may be absent, but only as a whole."""
        if "auto_map" in self.config:
            logger.warning(
                "%s has code of its own, which is not run: it is read as %s",
                self.repository.name,
                self.family.architecture,
            )
        asked = set(map(top_module, wanted))
        rules = [rule for rule in self.family.table(self.model) if top_module(rule.ours[0]) in asked]
        known = {top_module(rule.ours[0]) for rule in rules}
        table = entries(rules, {name: shape for name, shape in wanted.items() if top_module(name) in known})
        found = {entry: self._find(entry) for entry in table}
        held = {"backbone"}
        # A fine-tuned model's head may have the names of a pretraining one.
        if self.family in TASK_FAMILIES or not _FINE_TUNED.search(str(self.config.get("architectures"))):
            held |= {top_module(entry.rule.ours[0]) for entry in table if found[entry]}
        table = [entry for entry in table if top_module(entry.rule.ours[0]) in held]
        for entry in table:
            self._check(entry, found[entry])
        shapes = {name: shape for name, shape in wanted.items() if top_module(name) in held}
        weights = run_backward(table, shapes, lambda entry: found[entry][0].read())
        used = {stored.name for entry in table for stored in found[entry]}
        return dataclasses.replace(weights, unused=self._unused(used))

    def _find(self, entry: Entry) -> list[Stored]:
        """The tensor under each of its names."""
        names = (entry.name, *entry.rule.aliases)
        found = [stored for name in names if (stored := _lookup(self.tensors, self.family, name))]
        if all(np.array_equal(found[0].read(), other.read()) for other in found[1:]):
            return found
        if entry.rule.ours == ("head.bias",):
            # As in the published ALBERTs. transformers 4 and 5 both compute with the decoder's.
            return [stored for stored in found if "decoder" in stored.name]
        raise UserError(
            f"{self.repository.name}: {' and '.join(stored.name for stored in found)} differ, "
            "but are one tensor in this family. Use another model."
        )

    def _check(self, entry: Entry, found: list[Stored]) -> None:
        name = self.repository.name
        if not found:
            raise UserError(
                f"{name} lacks the tensor {entry.name}. Check that its weights and config.json belong together."
            )
        if found[0].shape != entry.shape:
            raise UserError(
                f"{name}: the tensor {found[0].name} has shape {list(found[0].shape)}, but config.json implies "
                f"{list(entry.shape)}. Check that they belong together."
            )
        if found[0].dtype not in FLOATS:
            raise UserError(
                f"{name}: the tensor {found[0].name} is {found[0].dtype}. Use a model that is not quantised."
            )

    def _unused(self, used: set[str]) -> tuple[str, ...]:
        """Other tasks' heads may be left out. A layer's tensor may not: the model would be a different one."""
        unused = [name for name in self.tensors if name not in used and not _BUFFERS.search(name)]
        if stray := next((name for name in unused if _IN_A_LAYER.search(name) and _NEVER_READ not in name), None):
            raise UserError(
                f"{self.repository.name} has a tensor {stray} for which its config.json has no place. "
                "Check that they belong together."
            )
        return tuple(unused)


def _read_config(name: str, config: Json, tensors: Mapping[str, Stored]) -> tuple[Family, ModelConfig]:
    try:
        if config.get("quantization_config"):
            raise UserError("it sets quantization_config. Use a model that is not quantised.")
        family = find_family(config.get("model_type"), tensors)
        settings = family.read(config)
        if "vocab_size" not in config:
            raise UserError("it has no vocab_size. Add it, or fetch the file again.")
        settings |= {"min_vocab_size": config["vocab_size"], "init_from": name}
        model = validate(ModelConfig, settings, ("model",))
    except UserError as error:
        raise UserError(f"cannot import {name}: in its config.json, {error}") from None
    except (TypeError, AttributeError, ArithmeticError) as error:
        raise UserError(
            f"cannot import {name}: its config.json has a value of the wrong kind ({error}). Fetch it again."
        ) from None
    if model.tied_head and _has_own_head(tensors, family):
        model = model.model_copy(update={"tied_head": False})
    return family, model


def _has_own_head(tensors: Mapping[str, Stored], family: Family) -> bool:
    """transformers 5 calls every T5 tied, so the tensors decide. Many tied models also keep a copy."""
    head = _lookup(tensors, family, family.head or "")
    embeddings = next(filter(None, (_lookup(tensors, family, name) for name in family.embeddings)), None)
    return head is not None and embeddings is not None and not np.array_equal(head.read(), embeddings.read())


def _lookup(tensors: Mapping[str, Stored], family: Family, name: str) -> Stored | None:
    names = [name, *(name.replace(f"LayerNorm{new}", f"LayerNorm{old}") for new, old in _OLD_NORM_NAMES.items())]
    names += [one.removeprefix(f"{family.prefix}.") for one in names]
    names += [f"transformer.{one}" for one in names]  # Where the classes for some tasks keep their backbone.
    return next((tensors[one] for one in names if one in tensors), None)
