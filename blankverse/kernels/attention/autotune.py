"""Choosing an attention kernel by measurement: each candidate is checked against XLA, and then timed."""

import concurrent.futures
import logging
from collections.abc import Sequence

from blankverse.kernels.attention.backend import AttentionSpec, Backend
from blankverse.kernels.attention.dispatch import Attention, BackendChoice
from blankverse.kernels.attention.masks import Mask
from blankverse.kernels.attention.self_check import Reference, draw_sample, forward_and_backward
from blankverse.kernels.selection import Agreement, KernelUse, select_kernel, time_calls
from blankverse.parallel.sharding import current_mesh_shape

logger = logging.getLogger(__name__)


def choose_kernel(
    candidates: Sequence[Backend],
    spec: AttentionSpec,
    mask: Mask | None = None,
    known: tuple[str, str] | None = None,
    agree: Agreement = lambda trial: trial,
) -> BackendChoice:
    """Run `select_kernel` on one device's part of a spec. Without `mask`, its rows of a real one, nothing is timed."""
    time = None if mask is None else lambda backend: time_kernel(backend, spec, mask)
    use = KernelUse(f"Attention ({spec})", "model.attention", Reference(spec).check, time)
    return BackendChoice(*select_kernel(candidates, use, known, agree))


def time_kernel(backend: Backend, spec: AttentionSpec, mask: Mask) -> float:
    """Return the seconds that a forward and a backward pass take."""
    run, sample = forward_and_backward(backend, spec), draw_sample(spec, mask)
    return time_calls(lambda: run(sample))


class CheckedAttention(Attention):
    """Gives each spec, when it is first traced, the first candidate that passes its check. It needs a single host."""

    def choose(self, spec: AttentionSpec) -> BackendChoice:
        if spec in self.choices:
            return self.choices[spec]
        choice = super().choose(spec)
        if choice.backend.name != "xla":
            local = spec.per_device(current_mesh_shape())
            # JAX's trace and mesh belong to a thread, so another can run the checks for real.
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                choice = thread.submit(choose_kernel, self.backends.candidates(local), local).result()
        logger.info("Attention (%s): %s, %s", spec, choice.backend.label, choice.reason)
        return choice
