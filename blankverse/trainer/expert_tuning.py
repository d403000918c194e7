"""Choosing the kernel for the matmuls of a model's experts, with the same result on every host."""

import logging

from flax import nnx
from jax.sharding import Mesh

from blankverse.configs.schema import Config
from blankverse.distributed.hosts import Hosts
from blankverse.kernels.experts.dispatch import GroupedBackends, GroupedSpec
from blankverse.kernels.experts.grouped_matmul import GroupedBackend
from blankverse.kernels.selection import KernelTrial, merge_trials
from blankverse.models.context import compute_dtype
from blankverse.models.experts import Experts
from blankverse.objectives.device_half import DeviceHalf
from blankverse.parallel.mesh import mesh_shape

logger = logging.getLogger(__name__)


def tune_grouped_matmul(
    config: Config, model: DeviceHalf, mesh: Mesh, hosts: Hosts | None = None, recorded: str | None = None
) -> GroupedBackend | None:
    """Return the backend for a model that has experts. Every host must call this.

    Without `hosts`, the first correct one is taken. Otherwise they are timed, unless the run has `recorded` one.
    """
    device, shape = mesh.devices.flat[0], mesh_shape(mesh)
    dtype, quantization = compute_dtype(config.model.dtype, device.platform).name, config.train.quantization
    configs = (module.config for _, module in nnx.iter_modules(model) if isinstance(module, Experts))
    sizes = {
        (one.experts // shape.shards("expert"), one.width, one.expert_size // shape.shards("ffn"))
        for one in configs
        if one.experts
    }
    if not (specs := [GroupedSpec(*size, dtype, quantization) for size in sorted(sizes)]):
        return None
    backends = GroupedBackends.for_device(config.model.grouped_matmul, device, quantization)
    if hosts is None:
        backend, reason = backends.choose(specs)
    else:
        hosts.require_same(
            "their packages", {"the experts' kernel": backends.default().name}, "Install the same on each."
        )
        tokens = config.train.batch_size * config.data.seq_len // config.train.microbatches
        backend, reason = backends.choose(
            specs,
            tokens * config.model.experts_per_token // (shape.shards("batch") * shape.shards("length")),
            None if recorded is None else (recorded, "as recorded in the run"),
            lambda own: KernelTrial(*hosts.gather_and_broadcast(own, merge_trials)),
        )
    is_slow = backend.name == "xla" and device.platform != "cpu" and config.model.grouped_matmul == "auto"
    level = logging.WARNING if is_slow else logging.INFO
    logger.log(level, "Experts (%s): %s, %s", "; ".join(map(str, specs)), backend.label, reason)
    return backend
