"""The sizes of the mesh's axes on some number of devices. It needs no JAX, so `submit` can check them."""

import math
from collections.abc import Mapping

from blankverse.configs.model import ModelConfig
from blankverse.configs.schema import Config
from blankverse.errors import UserError


def mesh_shape(config: Config, devices: int, slices: int, seen: str) -> dict[str, int]:
    """Between TPU slices the network is far slower, so only the replicas' gradients cross it."""
    sizes = config.mesh.model_dump()
    if sizes["data"] != -1 and -1 in sizes.values():
        sizes["data"] = math.lcm(sizes["data"], slices)
    fixed = math.prod(size for size in sizes.values() if size != -1)
    sizes = {axis: max(1, devices // fixed) if size == -1 else size for axis, size in sizes.items()}
    described = " x ".join(f"mesh.{axis}={size}" for axis, size in sizes.items())
    if math.prod(sizes.values()) != devices:
        raise UserError(f"{described} needs {math.prod(sizes.values())} devices, but {seen}")
    if sizes["data"] % slices:
        raise UserError(f"{described} cannot span {slices} slices. Make mesh.data a multiple of {slices}.")
    batch, microbatches = config.train.batch_size, config.train.microbatches
    replicas = sizes["data"] * sizes["fsdp"]
    if batch % (replicas * microbatches):
        raise UserError(
            f"train.batch_size={batch} cannot be split over mesh.data={sizes['data']} x mesh.fsdp={sizes['fsdp']} "
            f"x train.microbatches={microbatches}. {_remedy(config, replicas, sizes['tensor'], slices)}"
        )
    if undivided := undivided_dimension(config.model, sizes):
        axis, key, size = undivided
        raise UserError(
            f"mesh.{axis}={sizes[axis]} does not divide model.{key}={size}. Use a mesh.{axis} that does, such as "
            f"{math.gcd(size, sizes[axis])}, and give the other devices to mesh.data."
        )
    return sizes


def undivided_dimension(model: ModelConfig, sizes: Mapping[str, int]) -> tuple[str, str, int] | None:
    """Return a mesh axis that does not divide a dimension which it shards, with that dimension's key and size.

    Key and value heads may be fewer than the tensor axis, and are then replicated.
    """
    dimensions = [
        ("fsdp", "width", model.width),
        ("fsdp", "embedding_width", model.embedding_size),
        ("tensor", "heads", model.heads),
        ("tensor", "ffn_width", model.ffn_size),
    ]
    return next((one for one in dimensions if model.is_transformer and one[2] % sizes[one[0]]), None)


def _remedy(config: Config, replicas: int, tensor: int, slices: int) -> str:
    """Prefer other micro-batches or another mesh, which keep the result, to another batch size, which does not."""
    batch, microbatches = config.train.batch_size, config.train.microbatches
    parts = replicas * microbatches
    resize = f"a multiple of {parts}, such as {-(-batch // parts) * parts}"
    fewer = math.gcd(batch, replicas)
    wider = tensor * replicas // fewer
    fitting = next(count for count in range(microbatches, 0, -1) if batch // fewer % count == 0)
    if fewer == replicas:
        return f"Set train.microbatches={fitting}, or change the batch size to {resize}."
    model, divides = (
        config.model,
        not undivided_dimension(config.model, {"fsdp": fewer // slices or 1, "tensor": wider}),
    )
    if fewer % slices == 0 and model.is_transformer and model.num_kv_heads % wider == 0 and divides:
        mesh = f"mesh.data={slices} mesh.fsdp={fewer // slices} mesh.tensor={wider} train.microbatches={fitting}"
        return f"Set {mesh}, or change the batch size to {resize}."
    return f"No mesh of these devices splits it, so use {resize}."
