"""A baseline's data and run folder, which have the same formats as those of any run."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from blankverse.baselines.settings import Baseline
from blankverse.checkpoint.metadata import RunMetadata
from blankverse.checkpoint.reader import CheckpointReader
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.data import UNNAMED
from blankverse.configs.resume import check_resumable, with_stored_defaults
from blankverse.configs.schema import Config
from blankverse.data_pipeline.sampling.holdout import SourceSplit, count_tokens, split_sources
from blankverse.data_pipeline.sampling.mixture import BranchPoint, TokenRanges
from blankverse.data_pipeline.sampling.stream import Stream
from blankverse.data_pipeline.stores.store import TokenStore
from blankverse.data_pipeline.tokenizers.tokenizer import Ids, Tokenizer
from blankverse.trainer.inputs import open_stores
from blankverse.trainer.loggers import check_loggers
from blankverse.trainer.resume import check_sources

logger = logging.getLogger(__name__)


class DocumentBatch(NamedTuple):
    """The tokens of several documents."""

    ids: Ids
    """The documents' tokens, concatenated."""
    lengths: Int[np.ndarray, " documents"]
    is_ended: Bool[np.ndarray, " documents"]
    """False for a document that is truncated by the end of a range."""

    @classmethod
    def read(cls, store: TokenStore, ranges: TokenRanges) -> "DocumentBatch":
        """Read the part of each document that lies in each range of tokens."""
        starts, stops = np.array(ranges).T
        found = Stream(store, gap=0).read(starts, stops)
        starts, stops = starts[found.span_index], stops[found.span_index]
        lengths = np.minimum(found.stops, stops) - np.maximum(found.starts, starts)
        return cls(found.tokens, lengths[lengths > 0], (found.stops <= stops)[lengths > 0])

    def split(self) -> list[Ids]:
        return np.split(self.ids, np.cumsum(self.lengths)[:-1])


class SavedState(NamedTuple):
    step: int
    arrays: dict[str, np.ndarray]
    metadata: RunMetadata


@dataclass(frozen=True)
class BaselineRun:
    config: Config
    """The config with the settings that the run remembers, such as which checkpoints it keeps."""
    folder: RunFolder
    saved_steps: list[int]
    resumed: RunMetadata | None
    tokenizer: Tokenizer
    stores: Mapping[str, TokenStore]
    split: SourceSplit
    origin: BranchPoint

    @classmethod
    def open(cls, baseline: Baseline) -> "BaselineRun":
        """Open the data and check that the run can start or resume, without changing the run folder."""
        config, folder = baseline.config, RunFolder(baseline.config.run.dir)
        check_loggers(config.log)
        folder.check_usable()
        saved_steps = folder.saved_steps()
        resumed = folder.read_metadata() if saved_steps else None
        if resumed is not None:
            # The steps are checked later, since they may depend on the size of the corpus.
            may_change = ("train.steps", "objective.epochs")
            check_resumable(resumed.config, config, saved_steps[-1], baseline.settings, but=may_change)
            config = with_stored_defaults(config, resumed.config, baseline.settings)
        tokenizer, stores = open_stores(baseline.config, ("bos", "eos"), resumed)
        splits, origin = split_sources(config.data, stores, resumed.origin if resumed else BranchPoint())
        run = cls(config, folder, saved_steps, resumed, tokenizer, stores, splits[UNNAMED], origin)
        check_sources(config, run.make_metadata().sources, origin, resumed)
        store = stores[UNNAMED]
        logger.info(f"Vocabulary: {len(tokenizer):,} tokens")
        logger.info(
            f"Data: {store.num_documents:,} document(s), {store.num_tokens - run.train_tokens:,} tokens held out, "
            f"{run.train_tokens:,} to train on"
        )
        return run

    @property
    def train_tokens(self) -> int:
        return count_tokens(self.split.trained)

    def make_metadata(self, **counters: int) -> RunMetadata:
        return RunMetadata(self.config, self.tokenizer, {UNNAMED: self.split.key}, self.origin, counters=counters)

    @contextlib.contextmanager
    def lock(self) -> Iterator[SavedState | None]:
        """Lock the run folder, and yield its newest readable checkpoint."""
        folder, steps = self.folder, self.saved_steps
        with folder.lock():
            folder.take_over(steps)
            saved = folder.read_newest(steps, self._read)[1] if steps else None
            folder.quarantine_after(saved.step if saved else 0, steps)
            logger.info(f"Resuming {folder.path} from step {saved.step}" if saved else f"Starting {folder.path}")
            folder.write_metadata(self.make_metadata())
            yield saved

    def _read(self, step: int) -> SavedState:
        saved = CheckpointReader(self.folder.checkpoints / str(step))
        return SavedState(step, saved.arrays(), saved.metadata)
