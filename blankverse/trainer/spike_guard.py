"""The spike guard: which updates to skip, and when a run has diverged.

The devices skip an update, since the host runs ahead of them and sees a loss too late. The host only gives each step
its limits. These depend on the steps up to `LAG` before it and on no later ones, so they are the same however far ahead
the host happens to be, on every host and after a resume.
"""

import copy
import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

WINDOW = 128
LAG = 8
MIN_HISTORY = 32
MAX_STREAK = 32
"""Skipping cannot heal a spike that comes from the weights, so after this many in a row the history starts again."""

# A large batch has so little noise that six standard deviations alone would be a harmless bump.
_MIN_LOSS_RISE, _MIN_NORM_RISE, _MIN_DIVERGENCE = 0.05, 1.0, 0.25


class Limits(NamedTuple):
    """The largest loss and gradient norm with which a step makes its update, if its batch has the usual noise."""

    loss: Any = math.inf
    grad_norm: Any = math.inf
    usual_loss: Any = 0.0
    usual_noise: Any = 1.0

    def allow(self, loss: Any, grad_norm: Any, noise: Any) -> Any:
        """Apply the limits, on the host or on the devices. They widen with the batch's `DeviceHalf.loss_noise`."""
        widening = 1 + (noise > self.usual_noise) * (noise / self.usual_noise - 1)
        is_loss_normal = loss - self.usual_loss <= widening * (self.loss - self.usual_loss)
        return is_loss_normal & (grad_norm <= widening * self.grad_norm)


@dataclass
class _State:
    """What a checkpoint stores.

    Attributes:
        losses, norms, noises: The values of the latest steps that made an update.
        pending: The number and those values of each step that the limits do not cover yet, and whether it was
            skipped. The loss is None if it or the gradient norm was not finite.
        streak: The number of skipped steps in a row.
        ceiling: The loss above which the model is worse than it has been in this phase.
        strikes: The steps above the ceiling, less those below it, since the run was last healthy.
        healthy_step: The last step whose weights gave a normal loss.
        is_carried: Whether the ceiling is that of an earlier phase, at whose end the run was diverging.
        doubted_after: The `healthy_step` of each earlier phase that ended with a few strikes. The next phase cannot
            tell whether the run has recovered.
    """

    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    noises: list[float] = field(default_factory=list)
    pending: list[tuple[int, float | None, float, float, bool]] = field(default_factory=list)
    streak: int = 0
    ceiling: float | None = None
    strikes: int = 0
    healthy_step: int = 0
    is_carried: bool = False
    doubted_after: list[int] = field(default_factory=list)


class SpikeGuard:
    """Keeps the recent history of a run that continues after `step`. `stored` is an earlier result of `to_json`."""

    def __init__(self, sigmas: float, step: int, stored: dict[str, Any] | None = None) -> None:
        self._sigmas = sigmas
        self._state = _State(healthy_step=step) if stored is None else _State(**copy.deepcopy(stored))

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self._state)

    @property
    def strikes(self) -> int:
        return self._state.strikes

    @property
    def healthy_step(self) -> int:
        return self._state.healthy_step

    @property
    def protected_steps(self) -> list[int]:
        """The steps up to each of which the newest checkpoint must be kept."""
        return [*self._state.doubted_after, self._state.healthy_step]

    def begin_phase(self) -> None:
        """Forget the history, since another length, mask rate or mixture has another loss, but not a divergence."""
        old = self._state
        while old.pending:
            self._add(*old.pending.pop(0))
        self._state = new = _State(healthy_step=old.healthy_step, doubted_after=old.doubted_after)
        if old.strikes >= MAX_STREAK or old.is_carried:
            new.strikes, new.ceiling, new.is_carried = old.strikes, old.ceiling, True
        elif old.strikes:
            new.doubted_after.append(old.healthy_step)

    def observe(self, step: int, loss: float, grad_norm: float, noise: float, *, is_skipped: bool) -> None:
        if math.isfinite(loss + grad_norm):
            self._state.pending.append((step, loss, grad_norm, noise, is_skipped))
        else:
            self._state.pending.append((step, None, 0.0, 0.0, True))

    def limits(self, step: int) -> Limits:
        """Return a step's limits. Call this for every step, once the steps up to `LAG` before it have been observed."""
        state = self._state
        while state.pending and state.pending[0][0] <= step - LAG:
            self._add(*state.pending.pop(0))
        if len(state.losses) < MIN_HISTORY:
            return Limits()
        # Gradient norms have a long upper tail, and their logarithms do not.
        logs = np.log(np.maximum(state.norms, np.finfo(np.float32).tiny))
        norm = logs.mean() + max(self._sigmas * logs.std(ddof=1), math.log1p(_MIN_NORM_RISE))
        usual = float(np.mean(state.losses)), float(np.median(state.noises)) or 1.0
        return Limits(self._loss_limit(_MIN_LOSS_RISE), math.exp(min(norm, 80.0)), *usual)

    def _loss_limit(self, min_rise: float) -> float:
        losses = np.array(self._state.losses)
        return float(losses.mean() + max(self._sigmas * losses.std(ddof=1), min_rise * abs(losses.mean())))

    def _add(self, step: int, loss: float | None, norm: float, noise: float, is_skipped: bool) -> None:
        state = self._state
        is_normal = loss is not None and (state.ceiling is None or loss <= state.ceiling)
        state.strikes = max(0, state.strikes - 1) if is_normal else state.strikes + 1
        if not state.strikes:
            state.healthy_step = step - 1  # A step's loss measures the weights before its update.
            if state.is_carried:
                state.ceiling, state.is_carried = None, False
        state.streak = state.streak + 1 if is_skipped else 0
        if state.streak == MAX_STREAK:
            state.losses, state.norms, state.noises = [], [], []
        if loss is not None and not is_skipped:
            for values, value in ((state.losses, loss), (state.norms, norm), (state.noises, noise)):
                values[:] = [*values, value][-WINDOW:]
        # The limits follow a slow rise, so only the lowest one that there has been can show it.
        if len(state.losses) >= MIN_HISTORY:
            state.ceiling = min(state.ceiling or math.inf, self._loss_limit(_MIN_DIVERGENCE))
