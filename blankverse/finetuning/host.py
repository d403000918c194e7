"""The host half of a fine-tuning task. It reads labelled examples where another objective's reads text."""

import functools
import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from blankverse import plugins
from blankverse.configs.data import DataConfig, FilesConfig, source_section
from blankverse.configs.model import ModelConfig
from blankverse.configs.schema import Config
from blankverse.configs.settings import Settings
from blankverse.data_pipeline.batches import Field
from blankverse.data_pipeline.example_packing import Arrays, ExamplePiece, PieceOutput, sequence_arrays, sequence_fields
from blankverse.data_pipeline.readers.errors import ParseError
from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Ids, Tokenizer
from blankverse.errors import UserError
from blankverse.finetuning.readers.records import Columns, Record, Selection, read_labelled
from blankverse.objectives.host_half import LoaderHost

if TYPE_CHECKING:
    from blankverse.data_pipeline.sampling.mixture import BranchPoint
    from blankverse.finetuning.loader import ExampleLoader

logger = logging.getLogger(__name__)

Example = TypeVar("Example")
Layout = Literal["encoder", "xlnet", "decoder", "encoder-decoder", "plugin"]

_FRAMING: dict[Layout, Framing] = {
    "encoder": (("cls",), ("sep",)),
    "xlnet": ((), ("sep", "cls")),
    # GPT-1's start, delimiter and extract tokens. By spelling, since BOS would otherwise stand in for CLS.
    "decoder": (("bos",), ("<sep>", "<cls>")),
    "encoder-decoder": ((), ("eos",)),
    "plugin": (("bos",), ("eos",)),
}
_LEAST_ROW = 128

VOCABULARY_LOSS_KEYS = ("train.z_loss", "model.loss_chunk")
"""The settings that only a softmax over the vocabulary reads."""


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


class Input(NamedTuple):
    arrays: Arrays
    starts: list[int]
    """Where each of its texts begins."""
    summary: int
    """The position that sees all the others, and stands for the whole."""


class TaskHost(LoaderHost, Generic[Example]):
    layout: ClassVar[Layout] = "encoder"
    stack = "encoder"
    free_on_resume = ("objective.label", "objective.texts")  # The sources' fingerprints check what these select.
    known_fields: ClassVar[Sequence[str]]
    """Names by which a table's header is told from its title."""
    by_word: ClassVar[bool] = False
    """Its plain files have a word on each line."""
    longest_row: ClassVar[int] = 512
    """What `finetune` allows by default."""

    def __init__(self, settings: Any, tokenizer: Tokenizer, seq_len: int, framing: Framing | None = None) -> None:
        """`framing` replaces the task's own."""
        super().__init__(settings, tokenizer, seq_len)
        self._templates = [tokenizer.template(framing or self.framing, is_pair=is_pair) for is_pair in (False, True)]
        if self.room(2) < 2:
            raise UserError(f"data.seq_len={seq_len} leaves no room for text between the special tokens. Raise it.")
        self._input_names = list(self.input_fields)

    @classmethod
    def for_model(cls, model: ModelConfig) -> type["TaskHost[Any]"]:
        if plugin := plugins.STACKS.get(model.stack):
            if plugin.backbone is None:
                raise UserError(f"model.stack={model.stack} has no hidden states for a task. Use another model.")
            return _for_layout(cls, "plugin", model.stack)
        return _for_layout(cls, "xlnet" if model.positions == "transformer-xl" else model.stack, model.stack)

    @classmethod
    def frame(cls) -> Framing:
        return _FRAMING[cls.layout]

    @classmethod
    def special_tokens(cls, settings: Any) -> Sequence[str]:
        return ("pad", *cls.frame()[0], *cls.frame()[1])

    @property
    def framing(self) -> Framing:
        return self.frame()

    @classmethod
    def settings_from_data(cls, settings: Any, data: DataConfig) -> dict[str, Any]:
        sources = [(files, source_section(name)) for name, files in data.training_sources().items()]
        return cls.found_in(settings, lambda: [example for one in sources for example in cls.read(settings, *one)])

    @classmethod
    def check_data(cls, config: Config, *, is_new: bool) -> None:
        if is_new and not (config.model.init_from or config.data.tokenizer):
            raise UserError(
                f"{config.objective.name} is a task for a trained model. Set model.init_from, or data.tokenizer."
            )
        check_file_settings(config)

    def open_loader(
        self, data: DataConfig, batch_size: int, seed: int, origin: "BranchPoint | None"
    ) -> "ExampleLoader":
        from blankverse.finetuning.loader import ExampleLoader  # It imports grain, which imports JAX.

        examples = {name: self.read(self.settings, *files) for name, files in data.all_sets().items()}
        return ExampleLoader(data, examples, self, batch_size=batch_size, seed=seed, origin=origin)

    @classmethod
    def read(cls, settings: Any, files: FilesConfig, section: str, *, is_labelled: bool = True) -> list[Example]:
        """If the files need not be labelled, an example may lack its answer."""
        from blankverse.data_pipeline.discovery import locate_labeled  # It imports tensorstore, which takes seconds.

        select = functools.partial(cls.select, settings, is_labelled=is_labelled)
        parse = functools.partial(cls.parse, settings, is_labelled=is_labelled)
        return read_labelled(locate_labeled(files, section), select, parse, cls.known_fields, by_word=cls.by_word)

    @classmethod
    @abstractmethod
    def select(cls, settings: Any, columns: Columns, *, is_labelled: bool) -> Selection:
        """Choose the fields to read from one file."""

    @classmethod
    @abstractmethod
    def parse(
        cls, settings: Any, record: Record, fields: Selection, *, is_labelled: bool
    ) -> Iterator[Example | ParseError]:
        """Yield a record's examples. If the files must be labelled, one with no label is left out and noted."""

    @classmethod
    def found_in(cls, settings: Any, examples: Callable[[], list[Example]]) -> dict[str, Any]:
        """The settings that are left to the training examples, such as the labels."""
        return {}

    @classmethod
    @abstractmethod
    def main_metric(cls, settings: Any) -> str:
        """The one by which the best step is chosen."""

    @classmethod
    def reported_metric(cls, settings: Any) -> str:
        """The one of its scores that a study reports."""
        return cls.main_metric(settings)

    @abstractmethod
    def pieces(self, examples: Sequence[Example]) -> list[ExamplePiece]: ...

    @abstractmethod
    def predictions(
        self, examples: Sequence[Example], answers: Sequence[Sequence[PieceOutput]]
    ) -> list[dict[str, Any]]:
        """For each example, from the answers to its pieces: its `prediction`, and whatever helps to read that."""

    @abstractmethod
    def scores(self, examples: Sequence[Example], predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        """Over the examples that have an answer."""

    def fitted(self, pieces: Sequence[ExamplePiece]) -> dict[str, int]:
        """Settings for rows that are no longer than these pieces need."""
        return {"data.seq_len": self.row_for(max(len(piece.arrays["inputs"]) for piece in pieces))}

    @property
    def longest_answer(self) -> int:
        """In tokens, for a task whose answers are generated."""
        return 0

    def row_for(self, longest: int) -> int:
        return min(self.seq_len, max(_LEAST_ROW, -(-longest // 32) * 32))

    @property
    def input_fields(self) -> dict[str, Field]:
        more = {"types": self.stack == "encoder", "decoder_inputs": self.stack == "encoder-decoder"}
        return sequence_fields(self.seq_len) | {name: Field((self.seq_len,)) for name in more if more[name]}

    def room(self, texts: int) -> int:
        """The tokens of that many texts that one input can hold."""
        return self.seq_len - len(self._templates[texts - 1]) + texts

    def framed(self, *texts: Ids) -> Input:
        template, remaining = self._templates[len(texts) - 1], iter(texts)
        parts = [next(remaining) if text is None else [self.tokenizer[text]] for text, _ in template]
        ids, lengths = np.concatenate(parts).astype(np.int32), list(map(len, parts))
        arrays = sequence_arrays(ids) | {"types": np.repeat([kind for _, kind in template], lengths)}
        # An encoder-decoder answers from its decoder, which reads the input again.
        arrays["decoder_inputs"] = np.append(self.filler, ids[:-1])
        starts = [sum(lengths[:at]) for at, (text, _) in enumerate(template) if text is None]
        summary = 0 if self.layout in ("encoder", "plugin") else len(ids) - 1
        return Input({name: arrays[name] for name in self._input_names}, starts, summary)

    def warn_of_cuts(self, cut: int, total: int, what: str, setting: str = "data.seq_len") -> None:
        if cut:
            logger.warning(f"{cut:,} of {total:,} {what} are too long, and lose their ends. See {setting}")


def check_file_settings(config: Config) -> None:
    """Refuse a file-reading setting of the user's that none of the labelled files uses."""
    # These import tensorstore, which takes seconds.
    from blankverse.data_pipeline.discovery import locate_labeled
    from blankverse.data_pipeline.readers.options import READING_SETTINGS
    from blankverse.data_pipeline.setting_checks import check_reading_settings

    if any(key.rpartition(".")[2] in READING_SETTINGS for key in config.given):
        found = {section: locate_labeled(files, section) for files, section in config.data.all_sets().values()}
        check_reading_settings(config, found, is_labeled=True)


@functools.cache
def _for_layout(task: type, layout: Layout, stack: str) -> Any:
    return type(task.__name__, (task,), {"layout": layout, "stack": stack, "__module__": task.__module__})
