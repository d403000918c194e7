"""Choosing a kernel by measurement. Each is checked first, since a wrong one would train a wrong model with no sign."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import jax
import numpy as np
from jaxtyping import Array

from blankverse.errors import RunError, first_line
from blankverse.parallel.xla_flags import wants_determinism

logger = logging.getLogger(__name__)

_ROUNDS, _CALLS_PER_ROUND = 3, 5
# Accelerators multiply float32 in lower precision by default, so the same bounds serve it and bfloat16.
_TOLERANCE = 0.03
# A few wrong positions hardly move the error of a whole array, so each position has a bound too.
_POSITION_TOLERANCE = 0.25


class KernelError(RunError):
    """A kernel does not compile, fails to run, or gives wrong or irreproducible results."""


class Labeled(Protocol):
    @property
    def label(self) -> str: ...


Kernel = TypeVar("Kernel", bound=Labeled)


@dataclass(frozen=True)
class KernelUse(Generic[Kernel]):
    """An operation of a run, for which a kernel is to be chosen."""

    title: str
    setting: str
    """The key that names a backend for it."""
    check: Callable[[Kernel], float]
    """Returns a kernel's relative error, or raises `KernelError`."""
    time: Callable[[Kernel], float] | None
    """Returns a kernel's seconds on the run's shapes. Without it, the first correct kernel wins."""


class KernelTrial(NamedTuple):
    """A candidate's failure, or else its relative error against XLA and the time of a forward and backward pass."""

    failure: str | None = None
    error: float = 0.0
    seconds: float = 0.0


Agreement = Callable[[KernelTrial], KernelTrial]
"""Merges this host's trial with the others'."""


def merge_trials(trials: Sequence[Sequence]) -> KernelTrial:
    """Merge the hosts' trials. A failure on one host is a failure, and the slowest host sets the pace."""
    failures, errors, seconds = zip(*trials, strict=True)
    return KernelTrial(next(filter(None, failures), None), max(errors), max(seconds))


def select_kernel(
    candidates: Sequence[Kernel],
    use: KernelUse[Kernel],
    known: tuple[str, str] | None = None,
    agree: Agreement = lambda trial: trial,
) -> tuple[Kernel, str]:
    """Return the fastest correct candidate and the reason for it, and warn about each that fails.

    `known` is the label of a candidate that wins untimed if it is correct, and the reason to give.
    """
    passed, failures = dict[Kernel, KernelTrial](), []
    known_label, known_reason = known or (None, "")
    for kernel in sorted(candidates, key=lambda kernel: kernel.label != known_label):
        is_timed = use.time is not None and len(candidates) > 1 and kernel.label != known_label
        trial = agree(_run_trial(kernel, use, is_timed=is_timed))
        if trial.failure is not None:
            logger.warning("%s: %s is dropped, since %s", use.title, kernel.label, trial.failure)
            failures.append(f"{kernel.label}: {trial.failure}")
        elif is_timed:
            passed[kernel] = trial
        else:
            reason = known_reason if kernel.label == known_label else "the first that passed its check"
            return kernel, f"{reason}; within {trial.error:.2%} of XLA"
    if not passed:
        raise RunError(
            f"{use.title}: no kernel passed its check:\n  " + "\n  ".join(failures) + "\n"
            f"`blankverse doctor` looks for the cause. Set {use.setting}=xla to run without a fused kernel."
        )
    fastest = min(passed, key=lambda kernel: passed[kernel].seconds)
    times = ", ".join(f"{kernel.label} {1000 * trial.seconds:.3g} ms" for kernel, trial in passed.items())
    return fastest, f"the fastest of {times}; within {passed[fastest].error:.2%} of XLA"


def _run_trial(kernel: Kernel, use: KernelUse[Kernel], *, is_timed: bool) -> KernelTrial:
    try:
        error = use.check(kernel)
    except KernelError as failure:
        return KernelTrial(str(failure))
    try:
        return KernelTrial(None, error, use.time(kernel) if is_timed and use.time else 0.0)
    except Exception as failure:  # Such as a dense mask that does not fit in memory.
        return KernelTrial(f"it cannot run on the run's shapes: {first_line(failure)}")


def check_results(run: Callable[[], Mapping[str, np.ndarray]], expected: Mapping[str, np.ndarray]) -> float:
    """Run a kernel twice, and return the largest relative error among its results, or raise `KernelError`."""
    try:
        actual, again = run(), run()
    except Exception as error:  # Triton, cuDNN, Pallas and XLA each have their own types.
        raise KernelError(f"it cannot run here: {first_line(error)}") from error
    errors = []
    for name, right in expected.items():
        distances, sizes = (np.linalg.norm(x, axis=-1) for x in (actual[name] - right, right))
        typical = np.sqrt(np.square(sizes).mean())
        errors.append(float(np.sqrt(np.square(distances).mean()) / typical))
        if not errors[-1] < _TOLERANCE:
            raise KernelError(f"its {name} differs from XLA's by {errors[-1]:.1%}")
        if wrong := np.count_nonzero(distances > _POSITION_TOLERANCE * (sizes + typical)):
            raise KernelError(f"its {name} differs from XLA's at {wrong} position(s)")
        if wants_determinism() and not np.array_equal(actual[name], again[name]):
            raise KernelError(f"its {name} changes from one call to the next")
    return max(errors)


def time_calls(run: Callable[[], Mapping[str, Array]]) -> float:
    """Return the seconds that a call of a compiled function takes."""
    if not all(np.isfinite(np.asarray(result)).all() for result in run().values()):
        raise KernelError("its results are not finite")
    rounds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(_CALLS_PER_ROUND):  # Back to back, so that the device's time hides the dispatch.
            results = run()
        jax.block_until_ready(results)
        rounds.append((time.perf_counter() - start) / _CALLS_PER_ROUND)
    return min(rounds)
