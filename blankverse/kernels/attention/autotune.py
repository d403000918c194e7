"""Choosing an attention kernel by measurement: each candidate is checked against XLA, and then timed."""

import concurrent.futures
import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from blankverse.errors import RunError, first_line
from blankverse.kernels.attention.backend import AttentionSpec, Backend
from blankverse.kernels.attention.dispatch import Attention, BackendChoice
from blankverse.kernels.attention.masks import Mask
from blankverse.kernels.attention.self_check import KernelError, Reference, draw_sample, forward_and_backward

logger = logging.getLogger(__name__)

_ROUNDS, _CALLS_PER_ROUND = 3, 5


class KernelTrial(NamedTuple):
    """A candidate's failure, or else its relative error against XLA and the time of a forward and backward pass."""

    failure: str | None = None
    error: float = 0.0
    seconds: float = 0.0


def merge_trials(trials: Sequence[Sequence]) -> KernelTrial:
    """Merge the hosts' trials. A failure on one host is a failure, and the slowest host sets the pace."""
    failures, errors, seconds = zip(*trials, strict=True)
    return KernelTrial(next(filter(None, failures), None), max(errors), max(seconds))


def choose_kernel(
    candidates: Sequence[Backend],
    spec: AttentionSpec,
    mask: Mask | None = None,
    known: tuple[str, str] | None = None,
    agree: Callable[[KernelTrial], KernelTrial] = lambda trial: trial,
) -> BackendChoice:
    """Return the fastest correct candidate for one device's part of a spec, and warn about each that fails.

    `mask` is one device's rows of a real mask. Without it nothing is timed, and the first correct candidate wins.
    `known` is the label of a candidate that wins untimed if it is correct, and the reason to log. `agree` merges this
    host's trial with the others'.
    """
    reference, passed, failures = Reference(spec), dict[Backend, KernelTrial](), []
    known_label, known_reason = known or (None, "")
    for backend in sorted(candidates, key=lambda backend: backend.label != known_label):
        is_timed = mask is not None and len(candidates) > 1 and backend.label != known_label
        trial = agree(_run_trial(backend, reference, spec, mask if is_timed else None))
        if trial.failure is not None:
            logger.warning("Attention (%s): %s is dropped, since %s", spec, backend.label, trial.failure)
            failures.append(f"{backend.label}: {trial.failure}")
        elif is_timed:
            passed[backend] = trial
        else:
            reason = known_reason if backend.label == known_label else "the first that passed its check"
            return BackendChoice(backend, f"{reason}; within {trial.error:.2%} of XLA")
    if not passed:
        raise RunError(
            f"no attention kernel passed its check ({spec}):\n  " + "\n  ".join(failures) + "\n"
            "`blankverse doctor` looks for the cause. Set model.attention=xla to run without a fused kernel."
        )
    fastest = min(passed, key=lambda backend: passed[backend].seconds)
    times = ", ".join(f"{backend.label} {1000 * trial.seconds:.3g} ms" for backend, trial in passed.items())
    return BackendChoice(fastest, f"the fastest of {times}; within {passed[fastest].error:.2%} of XLA")


def time_kernel(backend: Backend, spec: AttentionSpec, mask: Mask) -> float:
    """Return the seconds that a forward and a backward pass take."""
    run, sample = forward_and_backward(backend, spec), draw_sample(spec, mask)
    if not all(np.isfinite(np.asarray(result)).all() for result in run(sample).values()):
        raise KernelError("its results are not finite")
    rounds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(_CALLS_PER_ROUND):  # Back to back, so that the device's time hides the dispatch.
            results = run(sample)
        jax.block_until_ready(results)
        rounds.append((time.perf_counter() - start) / _CALLS_PER_ROUND)
    return min(rounds)


def _run_trial(backend: Backend, reference: Reference, spec: AttentionSpec, mask: Mask | None) -> KernelTrial:
    try:
        error = reference.check(backend)
    except KernelError as failure:
        return KernelTrial(str(failure))
    try:
        return KernelTrial(None, error, 0.0 if mask is None else time_kernel(backend, spec, mask))
    except Exception as failure:  # Such as a dense mask that does not fit in memory.
        return KernelTrial(f"it cannot run on the run's shapes: {first_line(failure)}")


class CheckedAttention(Attention):
    """Gives each spec, when it is first traced, the first candidate that passes its check. It needs a single host."""

    def choose(self, spec: AttentionSpec) -> BackendChoice:
        if spec in self.choices:
            return self.choices[spec]
        choice = super().choose(spec)
        if choice.backend.name != "xla":
            # JAX's trace and mesh belong to a thread, so another can run the checks for real.
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                choice = thread.submit(choose_kernel, self.backends.candidates(spec), spec).result()
        logger.info("Attention (%s): %s, %s", spec, choice.backend.label, choice.reason)
        return choice
