"""The cuDNN backends for NVIDIA GPUs.

cuDNN has no segment ids. `Cudnn` keeps documents apart with a dense mask, built on the device. `CudnnPacked` says
where each document lies instead, and so does no work between them.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from blankverse.kernels.attention.backend import AttentionSpec, Bias, Keys, Queries
from blankverse.kernels.attention.cudnn_call import CudnnInputs, CudnnOptions, DocumentSpans, cudnn_attention
from blankverse.kernels.attention.masks import Mask
from blankverse.kernels.attention.sharded import run_sharded
from blankverse.kernels.dropout import Dropout

MAX_PACKED_DOCUMENTS = 32
"""The packed kernel reserves memory for this many documents in each row, each as long as the row."""

_AMPERE, _HOPPER = 80, 90
_UNUSED = -1

Segments = Int[Array, "batch length"]


@dataclass(frozen=True)
class Cudnn:
    compute_capability: int = _HOPPER
    interpret: bool = False
    """Give the same arguments to a reference implementation, on any platform."""
    name = label = "cudnn"

    def unsupported_reason(self, spec: AttentionSpec, platform: str) -> str | None:
        widest = 256 if self.compute_capability >= _HOPPER else 128
        if platform != "gpu" and not self.interpret:
            return f"needs an NVIDIA GPU, and this is a {platform.upper()}"
        if self.compute_capability < _AMPERE:
            return "needs an Ampere GPU or later"
        if spec.dtype != "bfloat16" and not self.interpret:
            return "runs in bfloat16 only (model.dtype)"
        if spec.dropout:
            return "has no dropout keyed by row (model.attention_dropout)"
        if spec.soft_cap is not None:
            return "has no soft cap (model.attention_soft_cap)"
        if spec.head_size % 8 or spec.head_size > widest:
            return f"needs a model.head_width that is a multiple of 8, up to {widest}"
        if spec.queries % 2 or spec.keys % 2:
            return "needs even lengths to train with a mask (data.seq_len)"
        return None

    def workspace_bytes(self, spec: AttentionSpec, rows: int) -> int:
        # With a bias, the mask is added to every head's, and the sum has a gradient as large.
        copies = (
            2 * spec.heads if spec.has_bias else int(spec.is_packed or spec.kind != "causal" or spec.query_shards > 1)
        )
        return rows * spec.pairs * 2 * copies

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
        return run_sharded(functools.partial(self._on_device, scale), query, key, value, mask, bias, None)

    def _on_device(
        self, scale: float, query: Queries, key: Keys, value: Keys, mask: Mask, bias: Bias | None, _: None
    ) -> Queries:
        needs_mask = bias is not None or mask.needs_segments or mask.shard is not None
        # Set the causal flag even with a mask, since that lets the kernel skip blocks.
        options = CudnnOptions(scale, mask.kind == "causal" and mask.shard is None, None if needs_mask else mask.window)
        return self._call(options, CudnnInputs(query, key, value, bias, mask if needs_mask else None))

    def _call(self, options: CudnnOptions, inputs: CudnnInputs) -> Queries:
        return _emulate(options, inputs) if self.interpret else cudnn_attention(options, inputs)


@dataclass(frozen=True)
class CudnnPacked(Cudnn):
    name = label = "cudnn-packed"

    def unsupported_reason(self, spec: AttentionSpec, platform: str) -> str | None:
        if spec.has_bias:
            return "takes no additive bias (model.positions=relative)"
        if spec.kind == "prefix" or (spec.kind == "full" and spec.window is not None):
            return "has no prefixes, and no window that looks ahead (model.window)"
        if spec.kind == "block":
            return "has no mask for block diffusion"
        if self.compute_capability < _HOPPER:
            return "needs a Hopper GPU or later"
        return super().unsupported_reason(spec, platform)

    def _on_device(
        self, scale: float, query: Queries, key: Keys, value: Keys, mask: Mask, bias: Bias | None, _: None
    ) -> Queries:
        packed = functools.partial(self._packed, scale)
        masked = functools.partial(super()._on_device, scale, bias=None, _=None)
        if mask.shard is not None:  # The kernel pairs whole documents.
            return masked(query, key, value, mask)
        can_pack = _can_pack(mask.query_segments) & _can_pack(mask.key_segments)
        return jax.lax.cond(can_pack, packed, masked, query, key, value, mask)

    def _packed(self, scale: float, query: Queries, key: Keys, value: Keys, mask: Mask) -> Queries:
        def zero_padding(x: Array, segments: Segments) -> Array:
            # The kernel writes nothing at the padding, of its result or of the gradients.
            return jnp.where(segments[..., None, None] > 0, x, 0)

        queries, keys = _pair_segments(mask)
        if jax.__version_info__ < (0, 11, 2):
            # These versions convert the keys' offsets to addresses using the number of query heads.
            key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))
        arrays = zero_padding(query, queries), zero_padding(key, keys), zero_padding(value, keys)
        options = CudnnOptions(scale, mask.kind == "causal", mask.window)
        return zero_padding(
            self._call(options, CudnnInputs(*arrays, spans=(_find_spans(queries), _find_spans(keys)))), queries
        )


def _can_pack(segments: Segments) -> Bool[Array, ""]:
    """Check that the documents are few, contiguous and numbered in order."""
    previous = jnp.pad(segments[:, :-1], [(0, 0), (1, 0)])
    is_in_order = (segments == 0) | (segments == previous) | (segments > jax.lax.cummax(previous, axis=1))
    return is_in_order.all() & (segments.max() <= MAX_PACKED_DOCUMENTS)


def _find_spans(segments: Segments) -> DocumentSpans:
    is_own = segments[:, None] == jnp.arange(1, MAX_PACKED_DOCUMENTS + 1)[:, None]
    lengths, offsets = is_own.sum(-1, dtype=jnp.int32), is_own.argmax(-1).astype(jnp.int32)
    lengths, offsets = (jnp.where(lengths > 0, x, _UNUSED) for x in (lengths, offsets))
    return DocumentSpans(lengths, jnp.pad(offsets, [(0, 0), (0, 1)], constant_values=_UNUSED))


def _pair_segments(mask: Mask) -> tuple[Segments, Segments]:
    """Turn a segment that only one side has into padding, since the kernel pairs the nth queries with the nth keys."""
    ids = jnp.arange(MAX_PACKED_DOCUMENTS + 1)[:, None]
    sides = mask.query_segments, mask.key_segments
    is_paired = jnp.logical_and(*((side[:, None] == ids).any(-1) for side in sides))
    queries, keys = (side * jnp.take_along_axis(is_paired, side, axis=1) for side in sides)
    return queries, keys


def _emulate(options: CudnnOptions, inputs: CudnnInputs) -> Queries:
    """Compute what cuDNN does from the same arguments, with NaN where it leaves memory unwritten."""

    def segments(spans: DocumentSpans, length: int) -> Segments:
        within = jnp.arange(length) - spans.offsets[:, :-1, None]
        is_own = (within >= 0) & (within < spans.lengths[..., None])
        return (is_own * (spans.lengths >= 0).cumsum(1)[..., None]).sum(1)

    query, key, value, bias, mask, spans = inputs
    if spans is not None:
        mask = Mask("full", segments(spans[0], query.shape[1]), segments(spans[1], key.shape[1]))
    output = jax.nn.dot_product_attention(
        query,
        key,
        value,
        bias=None if bias is None else bias[None].astype(query.dtype),
        mask=None if mask is None else mask.dense()[:, None],
        scale=options.scale,
        is_causal=options.is_causal,
        local_window_size=None if options.window is None else (options.window, 0),
    )
    if spans is None or mask is None:
        return output
    return jnp.where(mask.query_segments[..., None, None] > 0, output, jnp.nan)
