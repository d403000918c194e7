"""Splash attention, the block-sparse flash kernel for TPUs."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from blankverse.kernels.attention.backend import AttentionSpec, Bias, Keys, Queries
from blankverse.kernels.attention.masks import Mask, QueryShard
from blankverse.kernels.attention.sharded import run_sharded
from blankverse.kernels.dropout import Dropout

_LANES = 128
_BLOCKS = (512, 256, 128)


@dataclass(frozen=True)
class Splash:
    interpret: bool = False
    """Emulate the kernel, slowly, on any platform."""
    name = label = "splash"

    def unsupported_reason(self, spec: AttentionSpec, platform: str) -> str | None:
        if platform != "tpu" and not self.interpret:
            return f"needs a TPU, and this is a {platform.upper()}"
        if spec.has_bias:
            return "takes no additive bias (model.positions=relative)"
        if spec.dropout:
            return "has no dropout (model.attention_dropout)"
        if spec.query_shards > 1 and spec.block_size and spec.block_size % _LANES == 0:
            return "cannot shard the queries of a mask that is whole tiles (objective.block_size)"
        return None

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
        if mask.in_prefix is None:
            return run_sharded(
                functools.partial(self._on_device, soft_cap), query * scale, key, value, mask, None, None
            )
        # The kernel's pattern is static, and prefixes are not. So they attend in a pass of their own.
        prefixes = mask.key_segments * mask.in_prefix
        masks = Mask("full", prefixes, prefixes, mask.window), replace(mask, kind="causal", in_prefix=None)
        within, after = (self(query, key, value, part, None, None, scale, soft_cap) for part in masks)
        return jnp.where(mask.in_prefix[..., None, None], within, after)

    def _on_device(
        self, soft_cap: float | None, query: Queries, key: Keys, value: Keys, mask: Mask, *_: None
    ) -> Queries:
        # Pallas is slow to import, and only a TPU needs it.
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        length, keys = query.shape[1], key.shape[1]
        sees_all = mask.kind == "full" and (mask.window is None or mask.window >= keys - 1)
        shard = None if sees_all else mask.shard  # The devices then have the same pattern.
        query, key, value = (_pad(x).swapaxes(1, 2) for x in (query, key, value))
        shape = (query.shape[2], key.shape[2])
        pattern: splash.Mask
        if sees_all:
            pattern = splash.FullMask(shape)
        elif mask.block_size is not None or shard is not None:
            from blankverse.kernels.attention.splash_masks import ColumnMask

            own = np.arange(length)[None] if shard is None else shard.all_columns
            # Every query must have some key, so padding repeats the last real one.
            own = np.pad(np.minimum(own, keys - 1), [(0, 0), (0, shape[0] - length)], "edge").astype(np.int32)
            pattern = ColumnMask(own.tobytes(), keys, shape[1], mask.kind == "causal", mask.window, mask.block_size)
        elif mask.window is not None:
            pattern = splash.LocalMask(shape, (mask.window, 0 if mask.kind == "causal" else mask.window), offset=0)
        else:
            pattern = splash.CausalMask(shape)
        rows, columns = (next(block for block in _BLOCKS if size % block == 0) for size in shape)
        kernel = splash.make_splash_mha(
            splash.MultiHeadMask([pattern] * query.shape[1]),
            block_sizes=splash.BlockSizes(
                block_q=rows,
                block_kv=columns,
                block_q_dkv=rows,
                block_kv_dkv=columns,
                block_q_dq=rows,
                block_kv_dq=columns,
            ),
            attn_logits_soft_cap=soft_cap,
            head_shards=1,
            q_seq_shards=1 if shard is None else shard.count,
            residual_checkpoint_name="attention",
            interpret=self.interpret,
        )
        if shard is not None:
            kernel = _select_shard(kernel, shard)
        segments = (
            splash.SegmentIds(_pad(mask.query_segments), _pad(mask.key_segments)) if mask.needs_segments else None
        )
        return jax.vmap(kernel)(query, key, value, segments).swapaxes(1, 2)[:, :length]


def _select_shard(kernel: Any, shard: QueryShard) -> Any:
    """Keep one device's part of the kernel's tables of tiles, as its `manual_sharding_spec` would."""

    def select(table: Array | None) -> Array | None:
        return None if table is None else table.reshape(len(table), shard.count, -1, table.shape[2])[:, shard.index]

    tables = (
        info._replace(**{name: select(getattr(info, name)) for name in ("data_next", "mask_next", "block_mask")})
        for info in (kernel.fwd_mask_info, kernel.dq_mask_info, kernel.dkv_mask_info)
    )
    return type(kernel)(*tables, **kernel.kwargs)


def _pad(x: Array) -> Array:
    """Pad rows to whole tiles. The new positions are in segment 0, so they are padding."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % _LANES)] + [(0, 0)] * (x.ndim - 2))
