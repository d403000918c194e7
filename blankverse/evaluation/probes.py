"""What a linear model can read from each layer of a frozen one."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from jaxtyping import Float
from scipy import optimize, special

from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.schema import Config, ObjectiveConfig
from blankverse.data_pipeline.example_packing import ExamplePiece, PieceOutput
from blankverse.display import suppress_logging
from blankverse.evaluation import plots
from blankverse.evaluation.features import (
    PROBE_FILE,
    PROBE_VERSION,
    Layers,
    Pooling,
    States,
    hidden_states,
    normalised,
    pooled,
)
from blankverse.finetuning.host import TaskHost
from blankverse.finetuning.predictions import check_overrides
from blankverse.inference.runner import inference_config
from blankverse.objectives.protocols import get_labels
from blankverse.objectives.registry import Objective
from blankverse.storage.files import check_unused, json_bytes, staged_folder

Features = Float[np.ndarray, "vectors features"]
Scores = Float[np.ndarray, "vectors outputs"]

_MOST_ITERATIONS = 200


def fit_linear(features: Features, targets: np.ndarray, outputs: int, l2: float) -> Callable[[Features], Scores]:
    """Logistic regression, or for one output ridge regression, on standardised features."""
    mean, spread = features.mean(0), features.std(0) + 1e-6
    x = (features - mean) / spread

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = _linear(flat, outputs)
        value, slope = _cost(x @ weights + bias, targets)
        return value + l2 / 2 * np.square(weights).sum(), np.vstack([x.T @ slope + l2 * weights, slope.sum(0)]).ravel()

    weights, bias = _linear(_minimum(loss, (x.shape[1] + 1) * outputs), outputs)
    return lambda features: (features - mean) / spread @ weights + bias


def fit_mix(states: States, targets: np.ndarray, outputs: int, l2: float) -> tuple[float, ...]:
    """Learn a softmax over the layers together with a linear model of their sum (Peters et al., 2018)."""
    layers = np.ascontiguousarray(normalised(states).swapaxes(0, 1))
    layers -= layers.mean(1, keepdims=True)
    flattened = layers.reshape(len(layers), -1)

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        mix, (weights, bias) = special.softmax(flat[: len(layers)]), _linear(flat[len(layers) :], outputs)
        x = (mix.astype(np.float32) @ flattened).reshape(layers.shape[1:])
        value, slope = _cost(x @ weights + bias, targets)
        by_layer = flattened @ (slope @ weights.T).ravel()
        slopes = mix * (by_layer - mix @ by_layer), (x.T @ slope + l2 * weights).ravel(), slope.sum(0)
        return value + l2 / 2 * np.square(weights).sum(), np.concatenate(slopes)

    return tuple(special.softmax(_minimum(loss, len(layers) + (layers.shape[2] + 1) * outputs)[: len(layers)]).tolist())


def _linear(flat: np.ndarray, outputs: int) -> tuple[np.ndarray, np.ndarray]:
    both = flat.astype(np.float32).reshape(-1, outputs)
    return both[:-1], both[-1]


def _cost(scores: Scores, targets: np.ndarray) -> tuple[float, Scores]:
    """The mean loss, and its gradient."""
    if scores.shape[1] == 1:
        errors = scores - targets[:, None]
        return float(np.square(errors).mean(dtype=float)) / 2, errors / len(scores)
    log_chances, rows = special.log_softmax(scores, axis=1), np.arange(len(scores))
    slope = np.exp(log_chances)
    slope[rows, targets] -= 1
    return -float(log_chances[rows, targets].mean(dtype=float)), slope / len(scores)


def _minimum(loss: Callable[[np.ndarray], tuple[float, np.ndarray]], size: int) -> np.ndarray:
    def in_double(flat: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = loss(flat)
        return float(value), gradient.astype(float)

    options = {"maxiter": _MOST_ITERATIONS, "gtol": 1e-4}
    return optimize.minimize(in_double, np.zeros(size), jac=True, method="L-BFGS-B", options=options).x


logger = logging.getLogger(__name__)

_VECTORS_FOR_THE_MIX = 10_000


@dataclass(frozen=True)
class _Frozen:
    examples: Sequence[Any]
    pieces: list[ExamplePiece]
    states: np.ndarray
    """By layer, on disk: one for each target."""
    targets: np.ndarray

    def features(self, layers: Layers) -> np.ndarray:
        chunks = (self.states[layers.chosen, first : first + 4096] for first in range(0, len(self.targets), 4096))
        return np.concatenate([layers.gather_and_broadcast(chunk.swapaxes(0, 1)) for chunk in chunks])

    def scores(self, host: TaskHost[Any], by_target: np.ndarray) -> dict[str, float]:
        answers: list[list[PieceOutput]] = [[] for _ in self.examples]
        first = 0
        for piece in self.pieces:
            scored = piece.arrays["scored"]
            own = np.zeros((len(scored), by_target.shape[1]))
            own[scored], first = by_target[first : first + scored.sum()], first + scored.sum()
            answers[piece.example].append(PieceOutput(piece, {"scores": own}))
        return host.scores(self.examples, host.predictions(self.examples, answers))


def probe(
    source: PretrainedModel,
    task: str,
    train: Sequence[str],
    dev: Sequence[str],
    overrides: Sequence[str],
    out: Path,
    pooling: Pooling,
    l2: float,
) -> dict[str, Any]:
    """Each layer, the last four joined, and a learned mix of all. `pooling` is for tasks with one answer to a text."""
    check_unused(out, "--out")
    fresh = source.config.model_copy(
        update={"objective": ObjectiveConfig(name=task)}
    )  # Not a fine-tuned model's labels.
    config = inference_config(replace(source, config=fresh), train, overrides)
    check_overrides(Objective.of(config), overrides)
    with suppress_logging():  # The files are read again below.
        objective = Objective.of(config).for_training()
    tokenizer, framing = (
        source.tokenizer_and_framing()
    )  # A frozen model has never seen the tokens that fine-tuning may add.
    assert issubclass(objective.host_class, TaskHost)
    host = objective.host_class(objective.settings, tokenizer, config.data.seq_len, framing)
    sets = (
        host.read(host.settings, config.data.model_copy(update={"files": tuple(own)}), "data") for own in (train, dev)
    )
    every = Layers(tuple(range(config.model.layers + 1)))
    outputs, figure = len(get_labels(objective.device_half(source.vocab_size))), host.main_metric(host.settings)
    with staged_folder(out, "--out") as draft, tempfile.TemporaryFile(dir=draft) as file:
        known, tested = _frozen(source, config, host, list(sets), None if host.by_word else pooling, file)
        some = np.sort(np.random.default_rng(0).permutation(len(known.targets))[:_VECTORS_FOR_THE_MIX])
        mix = fit_mix(known.states[:, some].swapaxes(0, 1), known.targets[some], outputs, l2)
        choices = {str(layer): Layers((layer,)) for layer in every.chosen}
        choices |= {"last4": Layers(every.chosen[-4:]), "mix": Layers(every.chosen, mix)}
        scores = {}
        for name, layers in choices.items():
            model = fit_linear(known.features(layers), known.targets, outputs, l2)
            scores[name] = tested.scores(host, model(tested.features(layers)))
            logger.info("%-6s %s %.4f", name, figure, scores[name][figure])
        result = {"model": source.name, "task": task, "figure": figure, "scores": scores, "mix": mix}
        (draft / PROBE_FILE).write_bytes(json_bytes({"format_version": PROBE_VERSION, **result}))
        (draft / "probe.svg").write_bytes(
            plots.by_layer(source.name, figure, {name: own[figure] for name, own in scores.items()})
        )
    return result


def _frozen(
    source: PretrainedModel,
    config: Config,
    host: TaskHost[Any],
    sets: list[list[Any]],
    pooling: Pooling | None,
    file: IO[bytes],
) -> list[_Frozen]:
    by_set = [host.pieces(examples) for examples in sets]
    pieces = [piece for own in by_set for piece in own]
    targets = [piece.arrays["targets"][piece.arrays["scored"]] for piece in pieces]
    firsts, depth = np.cumsum([0, *map(len, targets)]), config.model.layers + 1
    logger.info(f"Reading {depth} layers' states for {firsts[-1]:,} targets")
    states = np.memmap(file, np.float32, "w+", shape=(depth, firsts[-1], config.model.width))
    numbered = [ExamplePiece(piece.arrays, at) for at, piece in enumerate(pieces)]
    for piece, own in hidden_states(source, config, numbered, Layers(tuple(range(depth)))):
        chosen = pooled(own, pooling) if pooling else own[piece.arrays["scored"]]
        states[:, firsts[piece.example] : firsts[piece.example + 1]] = chosen.swapaxes(0, 1)
    every_target = np.concatenate(targets).astype(host.fields["targets"].dtype)
    parts = slice(firsts[len(by_set[0])]), slice(firsts[len(by_set[0])], None)
    return [_Frozen(sets[at], by_set[at], states[:, part], every_target[part]) for at, part in enumerate(parts)]
