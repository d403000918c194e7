"""Reading a Hugging Face model. Only JSON and safetensors files are opened, so no code in it is ever run."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from blankverse import plugins
from blankverse.configs.model import ModelConfig
from blankverse.configs.validation import validate
from blankverse.data_pipeline.tokenizers.loader import find_tokenizer
from blankverse.data_pipeline.tokenizers.tokenizer import DECODER_START, Tokenizer
from blankverse.errors import UserError
from blankverse.huggingface.families import all_families, find_family
from blankverse.huggingface.families.family import Family, Json
from blankverse.huggingface.inheritance import BASE_MODEL
from blankverse.huggingface.tensor_files import FLOAT_DTYPES, StoredTensor, list_tensors
from blankverse.huggingface.tokenizer import apply_qwen2_rules
from blankverse.huggingface.weight_mapping import MappedTensor, WeightMap, expand_maps, import_weights
from blankverse.models.weights import Shapes, Weights, top_module
from blankverse.storage.files import read_json
from blankverse.storage.hub import Repository

logger = logging.getLogger(__name__)

_OLD_NORM_NAMES = {".weight": ".gamma", ".bias": ".beta"}
# Constants that older releases of transformers saved with the weights.
_BUFFERS = re.compile(r"\.(attn\.(masked_)?bias|inv_freq|position_ids)$")
_NEVER_READ = "EncDecAttention.relative_attention_bias"
_IN_A_LAYER = re.compile(r"(^|\.)(layer|layers|h|block|albert_layer_groups)\.\d+\.")


@dataclass(frozen=True)
class HFCheckpoint:
    """A Hugging Face model in a folder or on the hub, whose config and tensor headers have been read."""

    repository: Repository
    family: Family
    model: ModelConfig
    tensors: Mapping[str, StoredTensor]
    config: Json
    other_modalities: tuple[str, ...]
    """The tensors of a multimodal model that are not part of its text model."""

    @classmethod
    def open(cls, name: str) -> "HFCheckpoint":
        repository = Repository(name)
        path = repository.fetch(["config.json"]).get("config.json")
        if path is None:
            raise UserError(f"{name} is neither a run nor a Hugging Face model: it has no config.json. Check the name.")
        config = read_json(path)
        _read_config(name, config, {})  # Refuse an unsupported model before its weights are downloaded.
        family, stored = find_family(config["model_type"]), list_tensors(repository)
        tensors = {own: tensor for tensor in stored.values() if (own := family.unwrap_name(tensor.name))}
        others = tuple(name for name in stored if family.unwrap_name(name) is None)
        return cls(repository, *_read_config(name, config, tensors), tensors, family.unwrap_config(config), others)

    @property
    def objective(self) -> str | None:
        """The objective of the second head, if the model was saved from a class that uses one."""
        is_used = self.family.architecture in self._architectures
        return self.family.second_head.objective if self.family.second_head and is_used else None

    @property
    def _architectures(self) -> str:
        return str(self.config.get("architectures"))

    def with_task(self, task: str | None) -> "HFCheckpoint":
        """Return the same files, read as the class for a fine-tuning task. Any other task changes nothing."""
        for family in all_families():
            if family.is_finetuned and (family.model_type, family.task) == (self.family.model_type, task):
                return dataclasses.replace(self, family=family)
        return self

    def read_tokenizer(self, defaults: Json) -> Tokenizer | None:
        """Return the model's tokenizer, if it has one, with `defaults` added to its settings."""
        if (tokenizer := find_tokenizer(self.repository)) is None:
            return None
        if self.family.model_type == "qwen2":
            tokenizer = apply_qwen2_rules(tokenizer) or tokenizer
        if self.model.stack == "encoder-decoder" and (role := self._find_start_role(tokenizer, defaults)) != "pad":
            tokenizer = tokenizer.with_settings({DECODER_START: role})
        return tokenizer.with_settings(defaults)

    def _find_start_role(self, tokenizer: Tokenizer, defaults: Json) -> str:
        configs = self.config, defaults[BASE_MODEL]["generation"]
        given = {config.get("decoder_start_token_id") for config in configs} - {None}
        if role := next((role for role in ("pad", "bos") if given <= {tokenizer.find(role)}), None):
            return role
        other = next(index for index in given if index != tokenizer.find("pad"))
        raise UserError(
            f"cannot import {self.repository.name}: it sets decoder_start_token_id={other}, "
            "but blankverse starts a decoder with the tokenizer's padding or BOS token. Use another model."
        )

    def open_weights(self, wanted: Shapes) -> Weights:
        """Open the wanted parameters that the files hold. A head may be absent, but only as a whole."""
        if "auto_map" in self.config:
            logger.warning(
                "%s has custom code, which is not run: it is read as %s", self.repository.name, self.family.architecture
            )
        wanted_modules = set(map(top_module, wanted))
        maps = [one for one in self.family.map_weights(self.model) if _module(one) in wanted_modules]
        maps = self.family.match_layout(maps, self.tensors)
        mapped = expand_maps(maps, _select_modules(wanted, set(map(_module, maps))))
        found = {tensor: self._find(tensor) for tensor in mapped}

        present = {"backbone"}
        # A fine-tuned head may have the same tensor names as a pretraining head.
        has_task_head = any(part in self._architectures for part in plugins.FINETUNED_ARCHITECTURES)
        if self.family.is_finetuned or not has_task_head:
            present |= {_module(tensor.weight_map) for tensor in mapped if found[tensor]}
        mapped = [tensor for tensor in mapped if _module(tensor.weight_map) in present]
        for tensor in mapped:
            self._check(tensor, found[tensor])

        weights = import_weights(mapped, _select_modules(wanted, present), lambda tensor: found[tensor][0].read())
        used = {stored.name for tensor in mapped for stored in found[tensor]}
        return dataclasses.replace(weights, unused=self._list_unused(used))

    def _find(self, tensor: MappedTensor) -> list[StoredTensor]:
        """Return the stored copies of a tensor, under its name and its aliases."""
        names = (tensor.name, *tensor.weight_map.aliases)
        found = [stored for name in names if (stored := _lookup(self.tensors, self.family, name))]
        if all(np.array_equal(found[0].read(), other.read()) for other in found[1:]):
            return found
        if tensor.weight_map.param_names == ("head.bias",):
            # The published ALBERTs have two that differ. transformers 4 and 5 both use the decoder's.
            return [stored for stored in found if "decoder" in stored.name]
        raise UserError(
            f"{self.repository.name}: {' and '.join(stored.name for stored in found)} differ, "
            "but are one tensor in this family. Use another model."
        )

    def _check(self, tensor: MappedTensor, found: list[StoredTensor]) -> None:
        name = self.repository.name
        if not found:
            raise UserError(
                f"{name} lacks the tensor {tensor.name}. Check that its weights and config.json belong together."
            )
        stored = found[0]
        if stored.shape != tensor.shape:
            raise UserError(
                f"{name}: the tensor {stored.name} has shape {list(stored.shape)}, but config.json implies "
                f"{list(tensor.shape)}. Check that they belong together."
            )
        if stored.dtype not in FLOAT_DTYPES:
            raise UserError(f"{name}: the tensor {stored.name} is {stored.dtype}. Use a model that is not quantized.")

    def _list_unused(self, used: set[str]) -> tuple[str, ...]:
        """Other tasks' heads may go unused, but a layer's tensor may not, since that would change the model."""
        unused = [one.name for one in self.tensors.values() if one.name not in used and not _BUFFERS.search(one.name)]
        if stray := next((name for name in unused if _IN_A_LAYER.search(name) and _NEVER_READ not in name), None):
            raise UserError(
                f"{self.repository.name} has a tensor {stray} that its config.json does not describe. "
                "Check that they belong together."
            )
        return (*unused, *self.other_modalities)


def _module(weight_map: WeightMap) -> str:
    return top_module(weight_map.param_names[0])


def _select_modules(shapes: Shapes, modules: set[str]) -> Shapes:
    return {name: shape for name, shape in shapes.items() if top_module(name) in modules}


def _read_config(name: str, config: Json, tensors: Mapping[str, StoredTensor]) -> tuple[Family, ModelConfig]:
    try:
        if config.get("quantization_config"):
            raise UserError("it sets quantization_config. Use a model that is not quantized.")
        family = find_family(config.get("model_type"), tensors)
        config = family.unwrap_config(config)
        settings = family.read_config(config)
        if "vocab_size" not in config:
            raise UserError("it has no vocab_size. Add it, or download the file again.")
        settings |= {"min_vocab_size": config["vocab_size"], "init_from": name}
        model = validate(ModelConfig, settings, ("model",))
    except UserError as error:
        raise UserError(f"cannot import {name}: in its config.json, {error}") from None
    except (TypeError, AttributeError, ArithmeticError) as error:
        raise UserError(
            f"cannot import {name}: its config.json has a value of the wrong type ({error}). Download it again."
        ) from None
    if model.tied_head and _has_untied_head(tensors, family):
        model = model.model_copy(update={"tied_head": False})
    return family, model


def _has_untied_head(tensors: Mapping[str, StoredTensor], family: Family) -> bool:
    """Compare the values, since transformers 5 marks every T5 as tied, and many tied models store a copy."""
    head = _lookup(tensors, family, family.head or "")
    embeddings = next(filter(None, (_lookup(tensors, family, name) for name in family.embeddings)), None)
    return head is not None and embeddings is not None and not np.array_equal(head.read(), embeddings.read())


def _lookup(tensors: Mapping[str, StoredTensor], family: Family, name: str) -> StoredTensor | None:
    """Find a tensor under its current name, an older one, or the name that another class of the family gives it."""
    names = [name, *(name.replace(f"LayerNorm{new}", f"LayerNorm{old}") for new, old in _OLD_NORM_NAMES.items())]
    names += [one.removeprefix(f"{family.prefix}.") for one in names]
    names += [f"transformer.{one}" for one in names]
    return next((tensors[one] for one in names if one in tensors), None)
