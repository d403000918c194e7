"""A baseline's data and its run folder, which are those of any run."""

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
from blankverse.configs.defaults import with_stored_defaults
from blankverse.configs.resume import check_resumable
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


class Documents(NamedTuple):
    ids: Ids
    """End to end."""
    lengths: Int[np.ndarray, " documents"]
    is_ended: Bool[np.ndarray, " documents"]
    """False for a document that a range's end cuts short."""

    @classmethod
    def read(cls, store: TokenStore, ranges: TokenRanges) -> "Documents":
        """Read the part of each document that lies in each range of tokens."""
        starts, stops = np.array(ranges).T
        found = Stream(store, gap=0).read(starts, stops)
        starts, stops = starts[found.stretch], stops[found.stretch]
        lengths = np.minimum(found.stops, stops) - np.maximum(found.starts, starts)
        return cls(found.tokens, lengths[lengths > 0], (found.stops <= stops)[lengths > 0])

    def each(self) -> list[Ids]:
        return np.split(self.ids, np.cumsum(self.lengths)[:-1])


class Saved(NamedTuple):
    step: int
    arrays: dict[str, np.ndarray]
    record: RunMetadata


@dataclass(frozen=True)
class Run:
    config: Config
    """With the settings that the run remembers, such as which checkpoints it keeps."""
    folder: RunFolder
    saved_steps: list[int]
    earlier: RunMetadata | None
    tokenizer: Tokenizer
    stores: Mapping[str, TokenStore]
    split: SourceSplit
    origin: BranchPoint

    @classmethod
    def open(cls, baseline: Baseline) -> "Run":
        """It changes nothing in the folder."""
        config, folder = baseline.config, RunFolder(baseline.config.run.dir)
        check_loggers(config.log)
        folder.check_usable()
        saved_steps = folder.saved_steps()
        earlier = folder.read_metadata() if saved_steps else None
        if earlier is not None:
            # The steps are checked later, since they may follow from the size of the corpus.
            free = ("train.steps", "objective.epochs")
            check_resumable(earlier.config, config, saved_steps[-1], baseline.settings, but=free)
            config = with_stored_defaults(config, earlier.config, baseline.settings)
        tokenizer, stores = open_stores(baseline.config, baseline.special_tokens, earlier)
        splits, origin = split_sources(config.data, stores, earlier.origin if earlier else BranchPoint())
        run = cls(config, folder, saved_steps, earlier, tokenizer, stores, splits[UNNAMED], origin)
        check_sources(config, run.record(config).sources, origin, earlier)
        store = stores[UNNAMED]
        logger.info(f"Vocabulary: {len(tokenizer):,} tokens")
        logger.info(
            f"Data: {store.num_documents:,} document(s), {store.num_tokens - run.trained:,} tokens held out, "
            f"{run.trained:,} to train on"
        )
        return run

    @property
    def trained(self) -> int:
        return count_tokens(self.split.trained)

    def record(self, config: Config) -> RunMetadata:
        return RunMetadata(config, self.tokenizer, {UNNAMED: self.split.key}, self.origin)

    @contextlib.contextmanager
    def held(self, config: Config) -> Iterator[Saved | None]:
        """Take the folder, and yield its newest readable checkpoint."""
        folder, steps = self.folder, self.saved_steps
        with folder.lock():
            folder.take_over(steps)
            saved = folder.read_newest(steps, self._read)[1] if steps else None
            folder.quarantine_after(saved.step if saved else 0, steps)
            logger.info(f"Resuming {folder.path} from step {saved.step}" if saved else f"Starting {folder.path}")
            folder.write_metadata(self.record(config))
            yield saved

    def _read(self, step: int) -> Saved:
        saved = CheckpointReader(self.folder.checkpoints / str(step))
        return Saved(step, saved.arrays(), saved.metadata)
