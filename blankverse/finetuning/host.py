"""The base class of the tasks' host halves, which read labeled examples instead of a token store."""

import functools
import logging
import pkgutil
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from blankverse import plugins
from blankverse.configs.batch_schedule import BatchSchedule
from blankverse.configs.data import DataConfig, FilesConfig, source_section
from blankverse.configs.model import ModelConfig
from blankverse.configs.schema import Config
from blankverse.configs.settings import Settings
from blankverse.data_pipeline.batches import Field
from blankverse.data_pipeline.example_packing import Arrays, ExamplePiece, PieceOutput, sequence_arrays, sequence_fields
from blankverse.data_pipeline.readers.errors import ParseError
from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Ids, Tokenizer
from blankverse.errors import UserError
from blankverse.finetuning.readers.records import Columns, FieldSelection, LabeledRecord, read_labeled
from blankverse.objectives.host_half import LoaderHost

if TYPE_CHECKING:
    from blankverse.data_pipeline.sampling.mixture import BranchPoint
    from blankverse.finetuning.loader import ExampleLoader

logger = logging.getLogger(__name__)

Example = TypeVar("Example")
InputLayout = Literal["encoder", "xlnet", "decoder", "encoder-decoder", "plugin"]
ExampleOutputs = Sequence[Sequence[PieceOutput]]
"""For each example, the model's outputs for its pieces."""
Predictions = list[dict[str, Any]]
"""For each example, its line of `predictions.jsonl`."""

_FRAMING: dict[InputLayout, Framing] = {
    "encoder": (("cls",), ("sep",)),
    "xlnet": ((), ("sep", "cls")),
    # GPT-1's start, delimiter and extract tokens. Named by spelling, since the role `cls` would fall back to BOS.
    "decoder": (("bos",), ("<sep>", "<cls>")),
    "encoder-decoder": ((), ("eos",)),
    "plugin": (("bos",), ("eos",)),
}
_MIN_SEQ_LEN = 128

VOCABULARY_LOSS_KEYS = ("train.z_loss", "model.loss_chunk")
"""The settings that affect only a softmax over the vocabulary."""


class TaskSettings(Settings):
    # Examples are records with named fields. They are held in memory, shuffled in full and validated in full.
    ignores: ClassVar[tuple[str, ...]] = (
        *("data.block_rows", "data.open_blocks", "data.read_ahead_mib", "eval.max_rows"),
        *(
            f"data.{group}{key}"
            for group in ("", "sources.*.", "validation.*.")
            for key in ("split", "sentences", "text_field")
        ),
    )


class FramedInput(NamedTuple):
    arrays: Arrays
    starts: list[int]
    """The position of each text's first token."""
    summary: int
    """The position that attends to all the others, and represents the whole input."""


class TaskHost(LoaderHost, Generic[Example]):
    """Reads a task's examples, tokenizes them into pieces, and turns model outputs into predictions and metrics."""

    layout: ClassVar[InputLayout] = "encoder"
    stack = "encoder"
    free_on_resume = ("objective.label", "objective.texts")  # The sources' fingerprints check what these select.
    known_fields: ClassVar[Sequence[str]]
    """The usual field names, which distinguish a table's header from a title row."""
    by_word: ClassVar[bool] = False
    """Whether the task's plain-text files have one word per line."""
    max_seq_len: ClassVar[int] = 512
    """The longest row that `finetune` chooses by default."""

    def __init__(self, settings: Any, tokenizer: Tokenizer, seq_len: int, framing: Framing | None = None) -> None:
        super().__init__(settings, tokenizer, seq_len)
        self._templates = [tokenizer.template(framing or self.framing, is_pair=is_pair) for is_pair in (False, True)]
        if self.max_text_tokens(2) < 2:
            raise UserError(f"data.seq_len={seq_len} leaves no room for text between the special tokens. Raise it.")
        self._input_names = list(self.input_fields)

    @classmethod
    def for_model(cls, model: ModelConfig) -> type["TaskHost[Any]"]:
        if plugin := plugins.STACKS.get(model.stack):
            if plugin.backbone is None:
                raise UserError(f"model.stack={model.stack} has no hidden states for a task. Use another model.")
            return _specialize(cls, "plugin", model.stack)
        return _specialize(cls, "xlnet" if model.positions == "transformer-xl" else model.stack, model.stack)

    @classmethod
    def default_framing(cls) -> Framing:
        return _FRAMING[cls.layout]

    @classmethod
    def special_tokens(cls, settings: Any) -> Sequence[str]:
        opening, closing = cls.default_framing()
        return ("pad", *opening, *closing)

    @property
    def framing(self) -> Framing:
        return self.default_framing()

    @classmethod
    def settings_from_data(cls, settings: Any, data: DataConfig) -> dict[str, Any]:
        sources = [(files, source_section(name)) for name, files in data.training_sources().items()]
        return cls.infer_settings(settings, lambda: [item for args in sources for item in cls.read(settings, *args)])

    @classmethod
    def check_data(cls, config: Config, *, is_new: bool) -> None:
        if is_new and not (config.model.init_from or config.data.tokenizer):
            raise UserError(
                f"{config.objective.name} is a task for a trained model. Set model.init_from, or data.tokenizer."
            )
        check_file_settings(config)

    def open_loader(
        self, data: DataConfig, batch_size: BatchSchedule | int, seed: int, origin: "BranchPoint | None"
    ) -> "ExampleLoader":
        examples = {name: self.read(self.settings, *files) for name, files in data.all_sets().items()}
        loader_class = pkgutil.resolve_name("blankverse.finetuning.loader:ExampleLoader")  # It imports JAX, via grain.
        return loader_class(data, examples, self, batch_size=batch_size, seed=seed, origin=origin)

    @classmethod
    def read(cls, settings: Any, files: FilesConfig, section: str, *, needs_labels: bool = True) -> list[Example]:
        """Return the examples in `files`. Without `needs_labels`, that includes those with no label."""
        from blankverse.data_pipeline.discovery import locate_labeled  # It imports tensorstore, which takes seconds.

        select = functools.partial(cls.select_fields, settings, needs_labels=needs_labels)
        parse = functools.partial(cls.parse, settings, needs_labels=needs_labels)
        return read_labeled(locate_labeled(files, section), select, parse, cls.known_fields, by_word=cls.by_word)

    @classmethod
    @abstractmethod
    def select_fields(cls, settings: Any, columns: Columns, *, needs_labels: bool) -> FieldSelection:
        """Choose the fields to read from one file."""

    @classmethod
    @abstractmethod
    def parse(
        cls, settings: Any, record: LabeledRecord, fields: FieldSelection, *, needs_labels: bool
    ) -> Iterator[Example | ParseError]:
        """Yield a record's examples. With `needs_labels`, leave out and count those with no label."""

    @classmethod
    @abstractmethod
    def infer_settings(cls, settings: Any, read: Callable[[], list[Example]]) -> dict[str, Any]:
        """Return the unset settings, such as the labels, that follow from the training examples that `read` returns."""

    @property
    @abstractmethod
    def main_metric(self) -> str:
        """The validation metric that selects the best step."""

    @property
    def reported_metric(self) -> str:
        """The key of `score` that a study reports."""
        return self.main_metric

    @abstractmethod
    def make_pieces(self, examples: Sequence[Example]) -> list[ExamplePiece]:
        """Tokenize the examples into pieces, each of which fits in a row."""

    @abstractmethod
    def predict(self, examples: Sequence[Example], outputs: ExampleOutputs) -> Predictions:
        """Return each example's `prediction` and `label`, with any fields that help a person to read them."""

    @abstractmethod
    def _score_pairs(self, pairs: Sequence[tuple[Any, Any]]) -> dict[str, float]:
        """Return the task's metrics for one or more pairs of a label and a prediction."""

    def score(self, predictions: Predictions) -> dict[str, float]:
        """Return the task's metrics over the predictions that have a label. If none has, the result is empty."""
        pairs = [(line["label"], line["prediction"]) for line in predictions if line["label"] is not None]
        return self._score_pairs(pairs) if pairs else {}

    def fit_lengths(self, pieces: Sequence[ExamplePiece]) -> dict[str, int]:
        """Return settings that make the rows no longer than these pieces need."""
        return {"data.seq_len": self.round_seq_len(max(len(piece.arrays["inputs"]) for piece in pieces))}

    def round_seq_len(self, length: int) -> int:
        return min(self.seq_len, max(_MIN_SEQ_LEN, -(-length // 32) * 32))

    @property
    def input_fields(self) -> dict[str, Field]:
        fields = sequence_fields(self.seq_len)
        if self.stack == "encoder":
            fields["types"] = Field((self.seq_len,))
        elif self.stack == "encoder-decoder":
            fields["decoder_inputs"] = Field((self.seq_len,))
        return fields

    def max_text_tokens(self, num_texts: int) -> int:
        """Return how many tokens of one text or a pair fit in a row beside the special tokens."""
        return self.seq_len - len(self._templates[num_texts - 1]) + num_texts

    def add_special_tokens(self, *texts: Ids) -> FramedInput:
        template, remaining = self._templates[len(texts) - 1], iter(texts)
        parts = [next(remaining) if token is None else [self.tokenizer[token]] for token, _ in template]
        lengths = list(map(len, parts))
        ids = np.concatenate(parts).astype(np.int32)
        arrays = sequence_arrays(ids) | {"types": np.repeat([kind for _, kind in template], lengths)}
        # An encoder-decoder predicts from its decoder, which reads the same input shifted right.
        arrays["decoder_inputs"] = np.append(self.decoder_start, ids[:-1])
        starts = [sum(lengths[:index]) for index, (token, _) in enumerate(template) if token is None]
        summary = 0 if self.layout in ("encoder", "plugin") else len(ids) - 1
        return FramedInput({name: arrays[name] for name in self._input_names}, starts, summary)


def warn_truncated(count: int, total: int, what: str, setting: str = "data.seq_len") -> None:
    if count:
        logger.warning(f"{count:,} of {total:,} {what} are too long and will be truncated. See {setting}")


def check_file_settings(config: Config) -> None:
    """Reject a file-reading setting from the user that applies to none of the labeled files."""
    # These import tensorstore, which takes seconds.
    from blankverse.data_pipeline.discovery import locate_labeled
    from blankverse.data_pipeline.readers.options import READING_SETTINGS
    from blankverse.data_pipeline.setting_checks import check_reading_settings

    if any(key.rpartition(".")[2] in READING_SETTINGS for key in config.given):
        found = {section: locate_labeled(files, section) for files, section in config.data.all_sets().values()}
        check_reading_settings(config, found, is_labeled=True)


@functools.cache
def _specialize(task: type, layout: InputLayout, stack: str) -> Any:
    """Return a subclass for this kind of model, since special tokens are needed before there is an instance."""
    return type(task.__name__, (task,), {"layout": layout, "stack": stack, "__module__": task.__module__})
