"""Whether an export can be verified here, and what it is compared with."""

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
from blankverse.huggingface.extras import HEADS
from blankverse.huggingface.families.family import Family
from blankverse.huggingface.tensor_files import DTYPES, Pending, read_header
from blankverse.huggingface.verifier import MOST_POSITIONS, Verifier

# Peak memory: float32 copies of the weights and of the logits, and what PyTorch itself takes.
_WEIGHT_COPIES, _LOGIT_COPIES, _LIBRARY_BYTES = 3, 6, 10**9
_CGROUP_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}


@dataclass(frozen=True)
class Verification:
    """What was compared, and what was not and why."""

    logit_difference: float | None = None
    verified: tuple[str, ...] = ()
    not_verified: tuple[str, ...] = ()

    def __or__(self, other: "Verification") -> "Verification":
        verified, not_verified = self.verified + other.verified, self.not_verified + other.not_verified
        return Verification(self.logit_difference, verified, not_verified)


def missing_packages() -> str:
    return " ".join(name for name in ("torch", "transformers") if importlib.util.find_spec(name) is None)


def reason_to_skip(verify: bool | None, family: Family, parameters: int, vocab_size: int) -> str | None:
    """Return why the export will not be verified, or None. `verify=True` overrides the memory estimate."""
    if verify is False:
        return "--no-verify was given"
    if missing := missing_packages():
        return f"it needs `pip install {missing}`"
    needed = 4 * (_WEIGHT_COPIES * parameters + _LOGIT_COPIES * MOST_POSITIONS * vocab_size) + _LIBRARY_BYTES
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
    rooms, groups = [_read_size(root / "proc/meminfo", "MemAvailable")], root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents) if controller in _CGROUP_LIMITS else ():
            path = root / "sys/fs/cgroup" / controller / folder.relative_to("/") / _CGROUP_LIMITS[controller]
            if path.exists() and (limit := path.read_text().strip()).isdigit():
                rooms.append(int(limit) - _read_size(root / "proc/self/status", "VmRSS"))
    return max(min(rooms), 0)


def _read_size(path: Path, name: str) -> int:
    """Return in bytes a size that a file in /proc gives in kB."""
    return 1024 * int(re.findall(rf"^{name}:\s*(\d+)", path.read_text(), re.MULTILINE)[0])


def verify_export(
    folder: Path,
    source: PretrainedModel,
    family: Family,
    dtype: str,
    names: Collection[str],
    extra: Mapping[str, Pending],
) -> Verification:
    """Raise `RunError` unless the folder computes the model. It holds the parameters `names` and the `extra` heads."""
    verifier = Verifier(folder, family, source.config.sized_model(), *source.tokenizer_and_framing())
    second_head = family.second_head and family.second_head.ours
    # Every accelerator is left to training. The list of platforms may rule the CPU out.
    cpu = jax.local_devices(backend="cpu")[0] if "cpu" in (jax.config.values["jax_platforms"] or "cpu") else None
    with jax.default_device(cpu):
        difference = verifier.compare_with_trained(lambda *inputs: _rounded(source, dtype).heads(inputs, second_head))
    heads = "both heads' logits" if second_head else "logits"
    result = Verification(difference, (f"the same token ids in transformers, and {heads} within {difference:.1e}",))
    if extra:
        for name, stored in read_header(folder / HEADS).items():
            if not np.array_equal(stored.read(), extra[name].read().astype(DTYPES[dtype])):
                raise RunError(f"{name} in {HEADS} is not the trained model's.")
        result |= Verification(verified=(f"the weights in {HEADS} are the model's",))
    is_untrained_import = source.step is None or (source.step == 0 and source.config.model.init_from is not None)
    return result | _compare_with_source(verifier, source, dtype, names) if is_untrained_import else result


def _compare_with_source(
    verifier: Verifier, source: PretrainedModel, dtype: str, names: Collection[str]
) -> Verification:
    base = source if source.step is None else _reopened_base(source)
    if base is None or base.folder is None:
        return Verification(not_verified=("the match with model.init_from, which is no Hugging Face model in reach",))
    # Without that file, transformers guesses a tokenizer class from the model's, and rebuilds the pipeline for it.
    if (base.folder / "tokenizer_config.json").is_file():
        verifier.compare_tokenizer_with_source(base.folder, with_framing=source.step is None)
        result = Verification(verified=(f"the same token ids and chat templates as {base.name}",))
    else:
        result = Verification(not_verified=(f"the tokenizer of {base.name}, which has no tokenizer_config.json",))
    is_changed = diff_models(source.config.model, base.config.model) or verifier.largest_id >= base.vocab_size
    if is_changed or not base.weights_for(source.model).shapes.keys() >= set(names):
        return result | Verification(not_verified=(f"the logits of {base.name}, as a setting, token or head is new",))
    difference = verifier.compare_with_source(base.folder, dtype)
    return result | Verification(
        verified=(f"the same generation settings as {base.name}, and logits within {difference:.1e}",)
    )


def _reopened_base(source: PretrainedModel) -> PretrainedModel | None:
    name = str(source.config.model.init_from)
    # A folder that has gone must not be looked up on the hub.
    if not Path(name).expanduser().exists() and name.partition("@")[0] != source.base_model:
        return None
    try:
        return with_model(name, None, lambda base: base)
    except (UserError, RunError):
        return None


def _rounded(source: PretrainedModel, dtype: str) -> TrainedModel:
    """Return the model with its weights as the export stores them, so that rounding is not taken for a fault."""
    trained = TrainedModel.from_pretrained(source)
    for name, value in trained.params.items():
        trained.params[name] = value.astype(DTYPES[dtype], copy=False).astype(np.float32, copy=False)
    return trained
