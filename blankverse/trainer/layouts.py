"""Resolving `model.remat`, `model.scan` and `model.loss_chunk` from `auto` to the fastest values that fit."""

from collections.abc import Callable, Sequence

from blankverse.configs.model import DEFAULT_LOSS_CHUNK
from blankverse.configs.schema import Config
from blankverse.parallel.axes import MeshShape
from blankverse.trainer.memory import MemoryEstimator, StepLayout

REMAT_COSTS = {"none": 1.0, "products": 1.05, "attention": 1.28, "full": 1.33}
"""The time of a step under each policy, relative to one that recomputes nothing."""
HEADROOM = 0.05
"""The fraction of a device's memory that is left for queued batches, validation and fragmentation."""

# A scan copies every residual into a stacked array and out again, but its compile time does not grow with depth.
_MAX_UNROLLED_LAYERS = {"gpu": 64, "cpu": 4}
# Each chunk of logits reads and writes the whole gradient of the vocabulary's table, so a GPU wants few.
_GPU_LOGITS_PER_CHUNK = 2**29
# The estimate of temporaries can be this much too high, so only a layout that misses by more is not worth compiling.
_MAX_OVERESTIMATE = 1.8


def candidate_layouts(config: Config, mesh: MeshShape, platform: str, tokens: int) -> list[StepLayout]:
    """List the layouts that the config's `auto` values allow on a mesh, from the fastest to the smallest."""
    model = config.model
    remats = list(REMAT_COSTS) if model.remat == "auto" else [model.remat]
    can_unroll = model.total_layers <= _MAX_UNROLLED_LAYERS.get(platform, 0)
    chunk = smallest_chunk = model.loss_chunk_size
    if model.loss_chunk == "auto" and platform == "gpu":
        positions = _GPU_LOGITS_PER_CHUNK * mesh.shards("vocab") // model.vocab_size(tokens)
        chunk = max(DEFAULT_LOSS_CHUNK, 2 ** (positions.bit_length() - 1))

    def layout(remat: str, unroll: bool, chunk: int) -> StepLayout:
        scan = not unroll if model.scan == "auto" else model.scan
        return StepLayout(mesh, config.train.microbatches, remat, scan, chunk)

    # The CPU's compiler undoes recomputation outside a loop.
    layouts = [layout(remat, can_unroll and (platform != "cpu" or remat == "none"), chunk) for remat in remats]
    if platform == "cpu" and model.remat == "auto" and layouts[0].scan:
        del layouts[0]  # There, recomputing the cheap operations takes less time than stacking their results.
    return list(dict.fromkeys([*layouts, layout(remats[-1], False, smallest_chunk)]))


def choose_layout(
    layouts: Sequence[StepLayout],
    limit: float,
    peak_bytes: Callable[[StepLayout], float],
    estimator: MemoryEstimator | None,
) -> StepLayout:
    """Return the first layout that leaves headroom under `limit`, or else the smallest.

    `peak_bytes` compiles a layout, so the estimator rules out the hopeless ones. The last two are always eligible,
    since either scanning or unrolling can need the least memory.
    """
    sizes: dict[StepLayout, float] = {}
    for layout in layouts:
        if estimator is not None and layout not in layouts[-2:]:
            least = estimator.argument_bytes(layout) + estimator.temp_bytes(layout) / _MAX_OVERESTIMATE
            if least > limit:
                continue
        sizes[layout] = peak_bytes(layout)
        if sizes[layout] <= (1 - HEADROOM) * limit:
            return layout
    # A tie is between layouts that the compiler refused, of which the last says most about what is needed.
    return min(reversed(sizes), key=sizes.__getitem__)
