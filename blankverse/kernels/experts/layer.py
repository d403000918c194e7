"""Running each token through its chosen experts, with no token dropped.

Each device sorts its own tokens inside `shard_map`. Outside it, the compiler would sort the whole batch everywhere.
With expert parallelism, a group of devices all-gathers its tokens, each applies the experts that it holds, and a
reduce-scatter adds up their results. Every shape is static, whatever the routing.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int, UInt32

from blankverse.configs.quantization import Quantization
from blankverse.kernels.dropout import Dropout
from blankverse.kernels.elementwise import activate
from blankverse.kernels.experts.grouped_matmul import GroupedBackend, Kernels, grouped_matmul
from blankverse.kernels.experts.permutation import Permutation, count_rows
from blankverse.kernels.gather import take_rows
from blankverse.parallel.sharding import mesh_axes, pad_length, partition_spec, shard_map, token_axes

UP_AXES, DOWN_AXES = ("expert", "expert_embed", "ffn"), ("expert", "ffn", "expert_embed")

CAPACITY = 1.5
"""With expert parallelism, a device has rows for so many times its even share. Any more take further passes."""


class Projection(NamedTuple):
    kernels: Kernels
    biases: Float[Array, "experts outputs"] | None = None


class ExpertWeights(NamedTuple):
    inputs: tuple[Projection, ...]
    """The projection that is activated and, if the experts are gated, the one that multiplies it."""
    output: Kernels


class Routing(NamedTuple):
    choices: Int[Array, "*tokens choices"]
    weights: Float[Array, "*tokens choices"]


class ExpertOptions(NamedTuple):
    activation: str
    backend: GroupedBackend
    quantization: Quantization = "none"
    dropout_rate: float = 0.0


class DropoutHashes(NamedTuple):
    copies: UInt32[Array, "*tokens choices"]
    columns: UInt32[Array, " inner"]


def apply_experts(
    x: Float[Array, "batch length width"],
    routing: Routing,
    weights: ExpertWeights,
    options: ExpertOptions,
    hashes: DropoutHashes | None = None,
) -> Float[Array, "batch length width"]:
    """Return the weighted sum of each token's experts. The weights are still in their FSDP shards."""
    (by_token, _), length, (experts, inner, width) = token_axes(len(x)), x.shape[1], weights.output.shape
    up, down = partition_spec(UP_AXES, (experts, width, inner)), partition_spec(DOWN_AXES, (experts, inner, width))
    specs = ExpertWeights(tuple(Projection(up, PartitionSpec(up[0], up[2])) for _ in weights.inputs), down)  # type: ignore[arg-type]
    hash_specs = hashes and DropoutHashes(by_token, PartitionSpec(up[2]))  # type: ignore[arg-type]
    on_device = functools.partial(_on_device, options, mesh_axes("expert", experts), mesh_axes("expert_embed", width))
    x, routing = jax.tree.map(pad_length, (x, routing))
    hashes = hashes and hashes._replace(copies=pad_length(hashes.copies))
    # Under tensor parallelism, each device returns its part of the sum, on a new leading axis.
    sharded = shard_map(on_device, (by_token, by_token, specs, hash_specs), PartitionSpec(up[2], *by_token))
    return jax.lax.reduce_sum(sharded(x, routing, weights, hashes), (0,))[:, :length]


def _on_device(
    options: ExpertOptions,
    expert_axes: tuple[str, ...],
    fsdp_axes: tuple[str, ...],
    x: Float[Array, "batch length width"],
    routing: Routing,
    weights: ExpertWeights,
    hashes: DropoutHashes | None,
) -> Float[Array, "1 batch length width"]:
    def gather(array: Array, axes: tuple[str, ...], axis: int = 0) -> Array:
        return jax.lax.all_gather(array, axes, axis=axis, tiled=True) if axes else array

    def gather_tokens(array: Array) -> Array:
        return gather(array.reshape(-1, array.shape[-1]), expert_axes)

    inputs = tuple(one._replace(kernels=gather(one.kernels, fsdp_axes, 1)) for one in weights.inputs)
    weights, own_copies = ExpertWeights(inputs, gather(weights.output, fsdp_axes, 2)), routing.choices.size
    tokens, (choices, factors) = jax.tree.map(gather_tokens, (x, routing))
    hashes = hashes and hashes._replace(copies=gather_tokens(hashes.copies))

    experts = len(weights.output)
    tile, most = options.backend.tile(own_copies / experts), len(tokens) * min(choices.shape[1], experts)
    rows = count_rows(min(most, math.ceil(CAPACITY * own_copies)), experts, tile)
    passes = -(-count_rows(most, experts, tile) // rows)
    first_expert = jax.lax.axis_index(expert_axes) * experts if expert_axes else 0
    permutation = Permutation.sort(choices - first_expert, experts, tile, passes * rows)

    def run_pass(start: Int[Array, ""] | int) -> Array:
        return _feed_forward(options, tokens, factors, weights, hashes, permutation.window(start, rows))

    y = run_pass(0)
    if passes > 1:
        # The further passes are rare, so they keep nothing for the backward pass but their inputs.
        @jax.checkpoint
        def run_further_pass(y: Array, start: Array) -> tuple[Array, None]:
            return y + jax.lax.cond(
                start < permutation.groups.ends[-1], run_pass, lambda _: jnp.zeros_like(y), start
            ), None

        further = jax.checkpoint(lambda y: jax.lax.scan(run_further_pass, y, rows * jnp.arange(1, passes))[0])
        y = jax.lax.cond(rows < permutation.groups.ends[-1], further, lambda y: y, y)
    return (jax.lax.psum_scatter(y, expert_axes, tiled=True) if expert_axes else y).reshape(1, *x.shape)


def _feed_forward(
    options: ExpertOptions,
    tokens: Float[Array, "tokens width"],
    factors: Float[Array, "tokens choices"],
    weights: ExpertWeights,
    hashes: DropoutHashes | None,
    permutation: Permutation,
) -> Float[Array, "tokens width"]:
    rows, groups = permutation.dispatch(tokens), permutation.groups

    def project(rows: Array, kernels: Kernels, biases: Array | None = None) -> Array:
        y = grouped_matmul(options.backend, options.quantization, rows, kernels, groups)
        return y if biases is None else y + take_rows(biases, groups.of_rows(len(rows))).astype(y.dtype)

    # Named, so that model.remat=products keeps them as it does a dense layer's.
    inner = activate(options.activation, *(checkpoint_name(project(rows, *one), "products") for one in weights.inputs))
    if hashes is not None:
        inner = Dropout(options.dropout_rate, hashes.copies.ravel()[permutation.copies], hashes.columns)(inner)
    # Weighted here, so that the backward pass does not need the wider outputs.
    return permutation.combine(project(_scale_rows(inner, permutation.dispatch_copies(factors)), weights.output))


@jax.custom_vjp
def _scale_rows(x: Float[Array, "rows width"], factors: Float[Array, "rows 1"]) -> Float[Array, "rows width"]:
    """Multiply in float32, and keep no float32 copy of `x` for the backward pass."""
    return (x * factors).astype(x.dtype)


def _scale_rows_backward(inputs: tuple[Array, Array], d_y: Array) -> tuple[Array, Array]:
    x, factors = inputs
    return _scale_rows(d_y, factors), (d_y.astype(jnp.float32) * x).sum(1, keepdims=True)


_scale_rows.defvjp(lambda *inputs: (_scale_rows(*inputs), inputs), _scale_rows_backward)
