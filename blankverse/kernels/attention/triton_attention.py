"""The Triton backend for NVIDIA GPUs: its tile sizes, and the JAX function around its kernels."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from blankverse.kernels.attention.backend import AttentionSpec, Bias, Keys, Queries
from blankverse.kernels.attention.key_ranges import KeyRanges
from blankverse.kernels.attention.masks import Mask
from blankverse.kernels.attention.sharded import run_sharded
from blankverse.kernels.dropout import Dropout, threshold
from blankverse.kernels.triton_call import KernelLaunch, find_missing_requirement, triton_call

_AMPERE, _HOPPER = 80, 90
_MAX_HEAD_DIM = 256
_SMALLEST_MATMUL = 16
_LARGEST_BLOCK = 128


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Tiling(NamedTuple):
    """The tile of each kernel."""

    forward: Tile
    query_gradient: Tile
    key_value_gradient: Tile


_BIAS_GRADIENT_TILE = Tile(64, 64, 4, 1)
# Keyed by the bytes of one head's vector. The first is the default. The last fits the 99 KiB of shared memory that the
# smaller Ampere and Ada GPUs have.
_TILINGS: dict[int, dict[str, Tiling]] = {
    128: {
        "medium": Tiling(Tile(128, 64, 8, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3)),
        "large": Tiling(Tile(128, 128, 8, 3), Tile(128, 64, 8, 3), Tile(64, 128, 8, 3)),
        "small": Tiling(Tile(64, 64, 4, 3), Tile(64, 32, 4, 3), Tile(32, 64, 4, 3)),
    },
    256: {
        "medium": Tiling(Tile(128, 64, 8, 3), Tile(128, 64, 8, 2), Tile(32, 128, 8, 3)),
        "large": Tiling(Tile(128, 128, 8, 2), Tile(128, 64, 8, 3), Tile(64, 128, 8, 2)),
        "small": Tiling(Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(32, 64, 4, 2)),
    },
    512: {
        "medium": Tiling(Tile(64, 32, 4, 2), Tile(64, 32, 8, 2), Tile(32, 64, 8, 2)),
        "large": Tiling(Tile(128, 64, 8, 2), Tile(64, 64, 8, 2), Tile(64, 64, 8, 2)),
        "small": Tiling(Tile(32, 32, 4, 1), Tile(32, 32, 4, 1), Tile(32, 32, 8, 1)),
    },
}
TILING_NAMES = tuple(_TILINGS[128])


@dataclass(frozen=True)
class Triton:
    tiling: str = TILING_NAMES[0]
    compute_capability: int = _HOPPER
    name = "triton"

    @property
    def label(self) -> str:
        return f"triton ({self.tiling} tiles)"

    def unsupported_reason(self, spec: AttentionSpec, platform: str) -> str | None:
        if self.compute_capability < _AMPERE:
            return "needs an Ampere GPU or later"
        if spec.head_size > _MAX_HEAD_DIM or _vector_bytes(spec.head_size, spec.dtype) not in _TILINGS:
            return f"needs a model.head_width of at most {_MAX_HEAD_DIM} in bfloat16, or half that in float32"
        longest = max(spec.queries, spec.keys) + _LARGEST_BLOCK
        if longest * max(spec.heads * spec.head_size, longest if spec.has_bias else 0) >= 2**31:
            return "addresses one row with 32 bits (data.seq_len)"
        return find_missing_requirement(platform)

    def workspace_bytes(self, spec: AttentionSpec, rows: int) -> int:
        return 0

    def __call__(
        self,
        query: Queries,
        key: Keys,
        value: Keys,
        mask: Mask,
        bias: Bias | None,
        dropout: Dropout | None,
        scale: float,
        soft_cap: float | None = None,
    ) -> Queries:
        def on_device(
            query: Queries, key: Keys, value: Keys, mask: Mask, bias: Bias | None, dropout: Dropout | None
        ) -> Queries:
            return self.attend(query, key, value, KeyRanges.from_mask(mask), bias, dropout, scale, soft_cap)

        return run_sharded(on_device, query, key, value, mask, bias, dropout)

    def attend(
        self,
        query: Queries,
        key: Keys,
        value: Keys,
        ranges: KeyRanges,
        bias: Bias | None = None,
        dropout: Dropout | None = None,
        scale: float = 1.0,
        soft_cap: float | None = None,
    ) -> Queries:
        """Attend on one device. The logits are `soft_cap * tanh(scale * query . key / soft_cap) + bias`.

        A query that sees no key, such as padding, gives zeros.
        """
        tiling = _TILINGS[_vector_bytes(query.shape[-1], query.dtype.name)][self.tiling]
        options = _Options(tiling, self.compute_capability, scale, soft_cap)
        ranges, dropout = jax.tree.map(_pad_to_blocks, (ranges, dropout))
        bias = None if bias is None else _pad_to_blocks(bias.astype(jnp.float32), axes=2)
        return _attend(options, _Inputs(query, key, value, bias, ranges, dropout))


class _Options(NamedTuple):
    tiling: Tiling
    compute_capability: int
    scale: float
    soft_cap: float | None


class _Inputs(NamedTuple):
    query: Queries
    key: Keys
    value: Keys
    bias: Bias | None
    ranges: KeyRanges
    dropout: Dropout | None


_Residuals = tuple[_Inputs, Queries, Float[Array, "batch heads padded"]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: _Options, inputs: _Inputs) -> Queries:
    return _forward(options, inputs)[0]


def _forward(options: _Options, inputs: _Inputs) -> tuple[Queries, _Residuals]:
    (batch, _, heads, _), padded = inputs.query.shape, inputs.ranges.query_segments.shape[1]
    outputs = {"Output": _like(inputs.query), "LogSumExp": jax.ShapeDtypeStruct((batch, heads, padded), jnp.float32)}
    results = _call("forward", options.tiling.forward, options, inputs, {}, outputs)
    # Named, so that a remat policy can keep them and not run the kernel again.
    output, log_sum_exp = (checkpoint_name(x, "attention") for x in results)
    return output, (inputs, output, log_sum_exp)


def _backward(options: _Options, residuals: _Residuals, d_output: Queries) -> tuple[_Inputs]:
    (inputs, output, log_sum_exp), tiling = residuals, options.tiling
    known = {"DOutput": d_output, "LogSumExp": log_sum_exp}
    outputs = {"DQuery": _like(inputs.query), "Delta": _like(log_sum_exp)}
    d_query, delta = _call(
        "query_gradient", tiling.query_gradient, options, inputs, known | {"Output": output}, outputs
    )
    known["Delta"] = delta
    outputs = {"DKey": _like(inputs.key), "DValue": _like(inputs.value)}
    d_key, d_value = _call("key_value_gradient", tiling.key_value_gradient, options, inputs, known, outputs)
    d_bias = None
    if inputs.bias is not None:
        (d_bias,) = _call("bias_gradient", _BIAS_GRADIENT_TILE, options, inputs, known, {"DBias": _like(inputs.bias)})
    return (_Inputs(d_query, d_key, d_value, d_bias, None, None),)  # type: ignore[arg-type]


_attend.defvjp(_forward, _backward)


def _call(
    name: str,
    tile: Tile,
    options: _Options,
    inputs: _Inputs,
    more_inputs: dict[str, Array],
    outputs: dict[str, jax.ShapeDtypeStruct],
) -> list[Array]:
    from blankverse.kernels.attention import triton_kernels  # Triton is optional.

    query, key, value, bias, ranges, dropout = inputs
    (batch, queries, heads, head_dim), (_, keys, kv_heads, _) = query.shape, key.shape
    rate = 0.0 if dropout is None else dropout.rate
    constants = triton_kernels.Constants(
        queries=queries,
        keys=keys,
        padding=_LARGEST_BLOCK,
        padded_queries=ranges.query_segments.shape[1],
        padded_keys=ranges.key_segments.shape[1],
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        ranges=ranges.starts.shape[1],
        block_q=tile.queries,
        block_k=tile.keys,
        block_d=_block_width(head_dim),
        scale=options.scale,
        soft_cap=options.soft_cap,
        dropout_threshold=threshold(rate),
        keep_probability=1 - rate,
    )
    query_blocks, key_blocks = constants.padded_queries // tile.queries, constants.padded_keys // tile.keys
    grid, static = (query_blocks, heads, batch), dict[str, object](C=constants)
    if name == "key_value_gradient":
        grid = (key_blocks, kv_heads, batch)
    elif name == "bias_gradient":
        grid, static = (key_blocks, query_blocks, heads), static | {"BATCH": batch}
    arrays = {
        "Query": query,
        "Key": key,
        "Value": value,
        "Bias": None if bias is None else bias.astype(query.dtype),
        "QuerySegments": ranges.query_segments,
        "KeySegments": ranges.key_segments,
        "Starts": ranges.starts,
        "Stops": ranges.stops,
        "QueryHashes": None if dropout is None else dropout.row_hashes,
        "KeyHashes": None if dropout is None else dropout.column_hashes,
        "Schedule": ranges.schedule(tile.queries, tile.keys, by_keys=name == "key_value_gradient"),
    }
    kernel = getattr(triton_kernels, name)
    launch = KernelLaunch(
        kernel, f"attention_{name}", grid, tile.warps, tile.stages, options.compute_capability, static
    )
    return list(triton_call(launch, arrays | more_inputs, outputs))


def _block_width(head_dim: int) -> int:
    return max(_SMALLEST_MATMUL, 1 << (head_dim - 1).bit_length())


def _vector_bytes(head_dim: int, dtype: str) -> int:
    return max(min(_TILINGS), _block_width(head_dim) * jnp.dtype(dtype).itemsize)


def _pad_to_blocks(x: Array, axes: int = 1) -> Array:
    """Pad the last axes with zeros, which in a mask stand for padding and an empty range."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - axes) + [(0, -size % _LARGEST_BLOCK) for size in x.shape[-axes:]])


def _like(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)
