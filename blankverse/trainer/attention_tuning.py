"""Choosing a run's attention kernels on its own shapes and masks, with the same result on every host."""

import dataclasses
import importlib.metadata
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import numpy as np

from blankverse.data_pipeline.cache import cache_folder
from blankverse.distributed.hosts import Hosts
from blankverse.errors import UserError
from blankverse.kernels.attention.autotune import choose_kernel
from blankverse.kernels.attention.backend import AttentionSpec, Backend
from blankverse.kernels.attention.dispatch import AttentionProbe, BackendChoice, Backends
from blankverse.kernels.attention.masks import Mask
from blankverse.kernels.attention.self_check import make_synthetic_mask
from blankverse.kernels.selection import KernelTrial, merge_trials
from blankverse.kernels.triton_call import find_missing_requirement
from blankverse.parallel.mesh import mesh_shape
from blankverse.parallel.xla_flags import compiler_options
from blankverse.storage.files import json_bytes, json_hash, make_folder, read_json, write_file
from blankverse.trainer.compiled_steps import StepFunctions
from blankverse.version import __version__

logger = logging.getLogger(__name__)

Rows = Mapping[str, np.ndarray]

_KERNEL_PACKAGES = ("jaxlib", "triton", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")


def tune_attention(
    steps: StepFunctions,
    read_rows: Callable[[], Rows],
    recorded: Mapping[str, str],
    hosts: Hosts,
    *,
    validates: bool,
    cache_dir: str | None,
) -> dict[AttentionSpec, BackendChoice]:
    """Choose a kernel for each use of attention in the train step, and in validation if the run `validates`.

    Args:
        steps: The run's steps, of which only the model and the mesh are used.
        read_rows: Reads the rows that one device has of one micro-batch.
        recorded: The kernels that the run has used so far, by spec. They are checked again but not timed.
        hosts: Every host must call this function.
        validates: Whether the run has validation rows.
        cache_dir: The `run.cache_dir`, in which the choices are kept for other runs.
    """
    backends = steps.attention.backends
    if all(backend.name == "xla" for backend in backends.considered()):
        return {}
    if backends.requested == "auto" and backends.platform == "gpu" and (missing := find_missing_requirement("gpu")):
        logger.warning("Triton attention would be faster on packed rows, windows, biases and dropout. It %s", missing)
    rows = read_rows()
    training = _compute_masks(steps, rows, training=True)
    validation = _compute_masks(steps, rows, training=False) if validates else {}
    choices: dict[AttentionSpec, BackendChoice] = {}
    trials: list[KernelTrial] = []

    def agree(own: KernelTrial) -> KernelTrial:
        trials.append(KernelTrial(*hosts.gather_and_broadcast(own, merge_trials)))
        return trials[-1]

    for spec in training | validation:
        local = spec.per_device(mesh_shape(steps.mesh))
        candidates = backends.candidates(local)
        labels = {backend.label for backend in candidates}
        hosts.require_same("their packages", {"the attention kernels": sorted(labels)}, "Install the same on each.")
        if not candidates:
            continue
        # Validation is too short a part of a run to be worth timing.
        mask, cache = training.get(spec), None
        known = (recorded[str(spec)], "as recorded in the run") if recorded.get(str(spec)) in labels else None
        if known is None and mask is not None:
            cache = cache_folder(cache_dir) / "attention" / _cache_name(steps, backends, candidates, local, mask)
            cached = hosts.run_on_primary(lambda: _read_label(cache))  # noqa: B023
            known = (cached, "as measured by an earlier run") if cached in labels else None
        trials.clear()
        choices[spec] = choose_kernel(candidates, local, mask, known, agree)
        # A failure may pass or be repaired, so a choice made without every candidate is not cached.
        if cache is not None and hosts.is_primary and not any(trial.failure for trial in trials):
            make_folder(cache.parent, "run.cache_dir")
            write_file(cache, json_bytes({"backend": choices[spec].backend.label}))
    return choices


def _compute_masks(steps: StepFunctions, rows: Rows, *, training: bool) -> dict[AttentionSpec, Mask]:
    """Compute the mask of each use of attention. The compiler drops the rest of the model."""
    probe = AttentionProbe()

    def masks(rows: Mapping[str, jax.Array]) -> list[Mask]:
        steps.trace_losses(rows, probe, training=training)
        return list(probe.masks.values())

    try:
        found = jax.jit(masks, compiler_options=compiler_options(jax.default_backend()))(dict(rows))
    except jax.errors.UnexpectedTracerError:  # The objective makes its masks inside a loop or a checkpoint.
        found = [make_synthetic_mask(spec, mask.query_segments.shape[0]) for spec, mask in probe.masks.items()]
    return dict(zip(probe.masks, found, strict=True))


def _cache_name(
    steps: StepFunctions, backends: Backends, candidates: list[Backend], spec: AttentionSpec, mask: Mask
) -> str:
    """Name a file by all that decides which kernel is fastest. Of the mask, that is roughly its documents' length."""
    segments = np.asarray(mask.key_segments)
    documents = 1 + np.count_nonzero(np.diff(segments)) / len(segments)
    installed = {one.name: one.version for one in importlib.metadata.distributions() if one.name in _KERNEL_PACKAGES}
    key = [
        [steps.mesh.devices.flat[0].device_kind, __version__, sorted(installed.items())],
        [compiler_options(backends.platform), [backend.label for backend in candidates]],
        [dataclasses.asdict(spec), len(segments), round(np.log2(documents))],
    ]
    return f"{json_hash(key)[:24]}.json"


def _read_label(path: Path) -> str | None:
    try:
        return str(read_json(path)["backend"])
    except (UserError, KeyError):  # Missing or corrupt, so it is measured and written again.
        return None
