"""Deciding whether an export can be verified on this machine, and running the comparisons."""

import importlib.util
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from blankverse.checkpoint.loader import with_model
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.checkpoint.trained import TrainedModel
from blankverse.configs.equivalence import diff_models
from blankverse.errors import RunError, UserError
from blankverse.huggingface.extras import HEADS_FILE
from blankverse.huggingface.families.family import Family
from blankverse.huggingface.tensor_files import EXPORT_DTYPES, LazyTensor, read_header
from blankverse.huggingface.verifier import MAX_POSITIONS, Verifier

# Peak memory: float32 copies of the weights and of the logits, and what PyTorch itself takes.
_WEIGHT_COPIES, _LOGIT_COPIES, _LIBRARY_BYTES = 3, 6, 10**9
_CGROUP_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}


@dataclass(frozen=True)
class Verification:
    """The checks that passed, and those that were skipped with their reasons."""

    logit_difference: float | None = None
    verified: tuple[str, ...] = ()
    not_verified: tuple[str, ...] = ()

    def __or__(self, other: "Verification") -> "Verification":
        verified, not_verified = self.verified + other.verified, self.not_verified + other.not_verified
        return Verification(self.logit_difference, verified, not_verified)


def missing_packages() -> str:
    """Return the packages that verification needs and that are not installed, separated by spaces."""
    return " ".join(name for name in ("torch", "transformers") if importlib.util.find_spec(name) is None)


def find_skip_reason(verify: bool | None, family: Family, num_params: int, vocab_size: int) -> str | None:
    """Return why the export will not be verified, or None. `verify=True` overrides the memory estimate."""
    if verify is False:
        return "--no-verify was given"
    if missing := missing_packages():
        return f"it needs `pip install {missing}`"
    needed = 4 * (_WEIGHT_COPIES * num_params + _LOGIT_COPIES * MAX_POSITIONS * vocab_size) + _LIBRARY_BYTES
    if not verify and needed > (available := available_memory()):
        return f"it needs about {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB is available"
    import transformers

    if hasattr(transformers, family.architecture):
        return None
    reason = f"transformers {transformers.__version__} has no {family.architecture}"
    if verify:
        raise UserError(f"{reason}. Upgrade it, or export without --verify.")
    return reason


def available_memory(root: Path = Path("/")) -> int:
    """Return the bytes that this process can still allocate, within the limit of any container or Slurm job."""
    if not (root / "proc/meminfo").exists():  # macOS reports only the total.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [_read_size(root / "proc/meminfo", "MemAvailable")]
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents) if controller in _CGROUP_LIMITS else ():
            path = root / "sys/fs/cgroup" / controller / folder.relative_to("/") / _CGROUP_LIMITS[controller]
            if path.exists() and (limit := path.read_text().strip()).isdigit():
                limits.append(int(limit) - _read_size(root / "proc/self/status", "VmRSS"))
    return max(min(limits), 0)


def _read_size(path: Path, name: str) -> int:
    """Return in bytes a size that a file in /proc gives in kB."""
    return 1024 * int(re.findall(rf"^{name}:\s*(\d+)", path.read_text(), re.MULTILINE)[0])


def verify_export(
    folder: Path,
    pretrained: PretrainedModel,
    family: Family,
    dtype: str,
    names: Collection[str],
    extra_heads: Mapping[str, LazyTensor],
) -> Verification:
    """Raise `RunError` unless the export, which holds the parameters `names` and `extra_heads`, matches the model."""
    verifier = Verifier(folder, family, pretrained.config.sized_model(), *pretrained.tokenizer_and_framing())
    second_head = family.second_head and family.second_head.param_name
    # Use the CPU, so that accelerators are left to training, unless `jax_platforms` excludes it.
    cpu = jax.local_devices(backend="cpu")[0] if "cpu" in (jax.config.values["jax_platforms"] or "cpu") else None
    with jax.default_device(cpu):
        difference = verifier.compare_with_trained(
            lambda *inputs: _load_rounded(pretrained, dtype).compute_heads(inputs, second_head)
        )
    heads = "both heads' logits" if second_head else "logits"
    result = Verification(difference, (f"the same token ids in transformers, and {heads} within {difference:.1e}",))
    if extra_heads:
        for name, stored in read_header(folder / HEADS_FILE).items():
            if not np.array_equal(stored.read(), extra_heads[name].read().astype(EXPORT_DTYPES[dtype])):
                raise RunError(f"{name} in {HEADS_FILE} differs from the trained model's.")
        result |= Verification(verified=(f"the weights in {HEADS_FILE} are the model's",))
    is_untrained_import = pretrained.step is None or (
        pretrained.step == 0 and pretrained.config.model.init_from is not None
    )
    if is_untrained_import and not pretrained.members:
        result |= _compare_with_base(verifier, pretrained, dtype, names)
    return result


def _compare_with_base(
    verifier: Verifier, pretrained: PretrainedModel, dtype: str, names: Collection[str]
) -> Verification:
    base = pretrained if pretrained.step is None else _reopen_base(pretrained)
    if base is None or base.folder is None:
        return Verification(not_verified=("model.init_from, which is not an available Hugging Face model",))
    if _is_adapted(pretrained, base):
        return Verification(not_verified=(f"{base.name}, from which the stack or the vocabulary was changed",))
    # Without that file, transformers guesses a tokenizer class from the model's, and rebuilds the pipeline for it.
    if (base.folder / "tokenizer_config.json").is_file():
        verifier.compare_tokenizer_with_base(base.folder, with_framing=pretrained.step is None)
        result = Verification(verified=(f"the same token ids and chat templates as {base.name}",))
    else:
        result = Verification(not_verified=(f"the tokenizer of {base.name}, which has no tokenizer_config.json",))
    is_changed = diff_models(pretrained.config.model, base.config.model) or verifier.max_token_id >= base.vocab_size
    if is_changed or not base.select_weights(pretrained.model).shapes.keys() >= set(names):
        return result | Verification(not_verified=(f"the logits of {base.name}, as a setting, token or head is new",))
    difference = verifier.compare_with_base(base.folder, dtype)
    return result | Verification(
        verified=(f"the same generation settings as {base.name}, and logits within {difference:.1e}",)
    )


def _is_adapted(pretrained: PretrainedModel, base: PretrainedModel) -> bool:
    has_same_tokens = base.tokenizer is None or pretrained.require_tokenizer().encodes_like(base.tokenizer)
    return pretrained.config.model.stack != base.config.model.stack or not has_same_tokens


def _reopen_base(pretrained: PretrainedModel) -> PretrainedModel | None:
    name = str(pretrained.config.model.init_from)
    # A deleted folder must not be looked up on the hub.
    if not Path(name).expanduser().exists() and name.partition("@")[0] != pretrained.base_model:
        return None
    try:
        return with_model(name, None, lambda base: base)
    except (UserError, RunError):
        return None


def _load_rounded(pretrained: PretrainedModel, dtype: str) -> TrainedModel:
    """Return the model with its weights as the export stores them, so that rounding does not count as a mismatch."""
    trained = TrainedModel.from_pretrained(pretrained)
    for name, value in trained.params.items():
        trained.params[name] = value.astype(EXPORT_DTYPES[dtype], copy=False).astype(np.float32, copy=False)
    return trained
