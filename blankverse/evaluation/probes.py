"""Linear probes on each layer of a frozen model.

The probes are fitted to convergence with L-BFGS, so they have no learning rate or schedule to tune.
"""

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
from blankverse.configs.schema import ObjectiveConfig
from blankverse.data_pipeline.example_packing import ExamplePiece, PieceOutput
from blankverse.display import suppress_logging
from blankverse.evaluation import plots
from blankverse.evaluation.features import (
    PROBE_FILE,
    PROBE_VERSION,
    LayerSelection,
    Pooling,
    StateReader,
    States,
    normalize,
    pool,
)
from blankverse.finetuning.host import TaskHost
from blankverse.finetuning.predictions import check_overrides
from blankverse.inference.runner import inference_config
from blankverse.objectives.protocols import get_labels
from blankverse.objectives.registry import Objective
from blankverse.storage.files import check_unused, json_bytes, staged_folder

logger = logging.getLogger(__name__)

Features = Float[np.ndarray, "vectors features"]
Outputs = Float[np.ndarray, "vectors outputs"]

_MAX_ITERATIONS = 200
_MAX_MIX_VECTORS = 10_000
_CHUNK = 4096
_DEFAULT_L2 = 1e-3


@dataclass(frozen=True)
class _FrozenSet:
    """Examples, with the hidden states at each of their targets. The states are memory-mapped."""

    examples: Sequence[Any]
    pieces: list[ExamplePiece]
    states: Float[np.ndarray, "layers targets width"]
    targets: np.ndarray

    def read_features(self, layers: LayerSelection) -> Features:
        chunks = (self.states[layers.indices, first : first + _CHUNK] for first in range(0, len(self.targets), _CHUNK))
        return np.concatenate([layers.combine(chunk.swapaxes(0, 1)) for chunk in chunks])

    def score(self, host: TaskHost[Any], outputs: Outputs) -> dict[str, float]:
        """Return the task's metrics, given a probe's output for each target."""
        by_example: list[list[PieceOutput]] = [[] for _ in self.examples]
        first = 0
        for piece in self.pieces:
            scored = piece.arrays["scored"]
            logits = np.zeros((len(scored), outputs.shape[1]))
            logits[scored] = outputs[first : first + scored.sum()]
            first += scored.sum()
            by_example[piece.example].append(PieceOutput(piece, {"scores": logits}))
        return host.score(host.predict(self.examples, by_example))


def probe(
    pretrained: PretrainedModel,
    task: str,
    train: Sequence[str],
    dev: Sequence[str],
    overrides: Sequence[str],
    out: Path,
    pooling: Pooling,
    l2: float,
) -> dict[str, Any]:
    """Probe each layer, the last four concatenated, and a learned mix. Tagging does not use `pooling`."""
    check_unused(out, "--out")
    layers = tuple(range(pretrained.config.model.layers + 1))
    prober = Prober(pretrained, task, train, overrides, layers)
    host, num_outputs, metric = prober.host, prober.num_outputs, prober.host.main_metric

    with staged_folder(out, "--out") as staging, tempfile.TemporaryFile(dir=staging) as file:
        train_set, dev_set = prober.extract_states(
            [prober.read(files, "data") for files in (train, dev)], pooling, file
        )
        sample = np.sort(np.random.default_rng(0).permutation(len(train_set.targets))[:_MAX_MIX_VECTORS])
        mix = fit_mix(train_set.states[:, sample].swapaxes(0, 1), train_set.targets[sample], num_outputs, l2)
        selections = {str(layer): LayerSelection((layer,)) for layer in layers}
        selections |= {"last4": LayerSelection(layers[-4:]), "mix": LayerSelection(layers, mix)}
        scores = {}
        for name, selection in selections.items():
            predict = fit_linear(train_set.read_features(selection), train_set.targets, num_outputs, l2)
            scores[name] = dev_set.score(host, predict(dev_set.read_features(selection)))
            logger.info("%-6s %s %.4f", name, metric, scores[name][metric])
        result = {"model": pretrained.name, "task": task, "figure": metric, "scores": scores, "mix": mix}
        (staging / PROBE_FILE).write_bytes(json_bytes({"format_version": PROBE_VERSION, **result}))
        chart = plots.plot_layers(pretrained.name, metric, {name: scores[name][metric] for name in scores})
        (staging / "probe.svg").write_bytes(chart)
    return result


class Prober:
    """A task whose labels come from the files `train`, and a model's states in some `layers` at the task's targets."""

    def __init__(
        self,
        pretrained: PretrainedModel,
        task: str,
        train: Sequence[str],
        overrides: Sequence[str],
        layers: Sequence[int],
    ) -> None:
        # A new objective section, so that a fine-tuned model's labels are not inherited.
        base = pretrained.config.model_copy(update={"objective": ObjectiveConfig(name=task)})
        self._config = config = inference_config(replace(pretrained, config=base), train, overrides)
        check_overrides(Objective.of(config), overrides)
        with suppress_logging():  # The files are read again.
            objective = Objective.of(config).for_training()
        # Use the model's own framing: a frozen model has never seen the special tokens that fine-tuning may add.
        tokenizer, framing = pretrained.tokenizer_and_framing()
        assert issubclass(objective.host_class, TaskHost)
        self.host = objective.host_class(objective.settings, tokenizer, config.data.seq_len, framing)
        self.num_outputs = len(get_labels(objective.device_half(pretrained.vocab_size)))
        self._reader, self._num_layers = StateReader(pretrained, config, layers), len(layers)

    def read(self, files: Sequence[str], section: str) -> list[Any]:
        return self.host.read(self.host.settings, self._config.data.model_copy(update={"files": tuple(files)}), section)

    def score_one_layer(self, splits: list[list[Any]]) -> dict[str, float]:
        """Fit a probe to the first of the layers, with mean pooling, and return the task's main metric."""
        with tempfile.TemporaryFile() as file:
            (train_set, dev_set), layer = self.extract_states(splits, "mean", file), LayerSelection((0,))
            predict = fit_linear(train_set.read_features(layer), train_set.targets, self.num_outputs, _DEFAULT_L2)
            scores = dev_set.score(self.host, predict(dev_set.read_features(layer)))
        return {self.host.main_metric: scores[self.host.main_metric]}

    def extract_states(
        self, splits: list[list[Any]], pooling: Pooling, file: IO[bytes]
    ) -> tuple[_FrozenSet, _FrozenSet]:
        """Run the model once over the training and dev examples, and keep the states at the targets in `file`."""
        host = self.host
        train_pieces, dev_pieces = map(host.make_pieces, splits)
        pieces = [ExamplePiece(piece.arrays, index) for index, piece in enumerate(train_pieces + dev_pieces)]
        by_piece = [piece.arrays["targets"][piece.arrays["scored"]] for piece in pieces]
        offsets = np.cumsum([0, *map(len, by_piece)])
        logger.info(f"Computing the states of {self._num_layers} layers for {offsets[-1]:,} targets")
        states = np.memmap(file, np.float32, "w+", shape=(self._num_layers, offsets[-1], self._config.model.width))
        for piece, hidden in self._reader(pieces):
            at_targets = hidden[piece.arrays["scored"]] if host.by_word else pool(hidden, pooling)
            states[:, offsets[piece.example] : offsets[piece.example + 1]] = at_targets.swapaxes(0, 1)
        targets = np.concatenate(by_piece).astype(host.fields["targets"].dtype)
        cut = offsets[len(train_pieces)]
        return (
            _FrozenSet(splits[0], train_pieces, states[:, :cut], targets[:cut]),
            _FrozenSet(splits[1], dev_pieces, states[:, cut:], targets[cut:]),
        )


def fit_linear(features: Features, targets: np.ndarray, num_outputs: int, l2: float) -> Callable[[Features], Outputs]:
    """Fit logistic regression, or with one output ridge regression, on standardized features."""
    mean, std = features.mean(0), features.std(0) + 1e-6
    x = (features - mean) / std

    def loss_and_grad(params: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = _unpack(params, num_outputs)
        loss, grad = _output_loss_and_grad(x @ weights + bias, targets)
        return loss + l2 / 2 * np.square(weights).sum(), np.vstack([x.T @ grad + l2 * weights, grad.sum(0)]).ravel()

    weights, bias = _unpack(_minimize(loss_and_grad, (x.shape[1] + 1) * num_outputs), num_outputs)
    return lambda features: (features - mean) / std @ weights + bias


def fit_mix(states: States, targets: np.ndarray, num_outputs: int, l2: float) -> tuple[float, ...]:
    """Learn a softmax over the layers together with a linear model of their sum (Peters et al., 2018)."""
    layers = np.ascontiguousarray(normalize(states).swapaxes(0, 1))
    layers -= layers.mean(1, keepdims=True)
    num_layers, _, width = layers.shape
    flat = layers.reshape(num_layers, -1)

    def loss_and_grad(params: np.ndarray) -> tuple[float, np.ndarray]:
        mix = special.softmax(params[:num_layers])
        weights, bias = _unpack(params[num_layers:], num_outputs)
        x = (mix.astype(np.float32) @ flat).reshape(layers.shape[1:])
        loss, grad = _output_loss_and_grad(x @ weights + bias, targets)
        mix_grad = flat @ (grad @ weights.T).ravel()
        grads = mix * (mix_grad - mix @ mix_grad), (x.T @ grad + l2 * weights).ravel(), grad.sum(0)
        return loss + l2 / 2 * np.square(weights).sum(), np.concatenate(grads)

    params = _minimize(loss_and_grad, num_layers + (width + 1) * num_outputs)
    return tuple(special.softmax(params[:num_layers]).tolist())


def _unpack(params: np.ndarray, num_outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """Split a flat vector into weights and a bias."""
    matrix = params.astype(np.float32).reshape(-1, num_outputs)
    return matrix[:-1], matrix[-1]


def _output_loss_and_grad(outputs: Outputs, targets: np.ndarray) -> tuple[float, Outputs]:
    """Return the mean squared error or cross-entropy, and its gradient with respect to the outputs."""
    if outputs.shape[1] == 1:
        errors = outputs - targets[:, None]
        return float(np.square(errors).mean(dtype=float)) / 2, errors / len(outputs)
    log_probs, rows = special.log_softmax(outputs, axis=1), np.arange(len(outputs))
    grad = np.exp(log_probs)
    grad[rows, targets] -= 1
    return -float(log_probs[rows, targets].mean(dtype=float)), grad / len(outputs)


def _minimize(loss_and_grad: Callable[[np.ndarray], tuple[float, np.ndarray]], size: int) -> np.ndarray:
    def in_float64(params: np.ndarray) -> tuple[float, np.ndarray]:
        loss, grad = loss_and_grad(params)
        return float(loss), grad.astype(float)

    options = {"maxiter": _MAX_ITERATIONS, "gtol": 1e-4}
    return optimize.minimize(in_float64, np.zeros(size), jac=True, method="L-BFGS-B", options=options).x
