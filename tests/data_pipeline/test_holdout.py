"""The held-out tokens are a sample of the whole source, and no training row ever sees one."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blankverse
from blankverse.baselines.settings import Baseline
from blankverse.checkpoint.metadata import RunMetadata
from blankverse.configs.data import DataConfig
from blankverse.data_pipeline.loader import Loader
from blankverse.data_pipeline.rows import NO_TOKEN, RowShape
from blankverse.data_pipeline.sampling.holdout import sample_ranges
from blankverse.data_pipeline.sampling.mixture import BranchPoint, source_key
from blankverse.trainer.inputs import open_stores
from blankverse.trainer.resume import branch_point
from tests.data_pipeline.support import RawMaker, write
from tests.support import store_of

STORED_RUN = Path(__file__).parents[1] / "compatibility/0.1.0/run/run.json"


def counting_store(lengths, first=0):
    """Each token's id is its place."""
    return store_of(np.split(first + np.arange(sum(lengths)), np.cumsum(lengths)[:-1]))


def tokens_in(batches):
    tokens = np.concatenate([batch.arrays["tokens"].ravel() for batch in batches])
    return tokens[tokens != NO_TOKEN].tolist()


class BorrowingMaker(RawMaker):
    """Notes every token that an objective could see, and the documents of each row and of its other text."""

    def __init__(self, row_shape):
        super().__init__(row_shape)
        self.seen, self.borrowed = set(), []

    def make_batch(self, rows):
        texts = rows.texts()
        draws = rows.uniform("other", 1)[texts.rows, 0]
        other = rows.other_text(texts.rows, rows.segments[texts.rows, texts.columns], draws, 30) if len(draws) else rows
        self.seen.update(*(array.ravel().tolist() for one in (rows, other) for array in (one.tokens, one.previous)))
        own = rows.tokens[texts.rows, texts.columns]
        self.borrowed += [(token, row[row != NO_TOKEN]) for token, row in zip(own, other.tokens, strict=False)]
        return super().make_batch(rows)


@given(st.integers(2, 2**50), st.floats(0, 1, exclude_max=True))
def test_the_ranges_are_in_order_and_hold_the_count_with_one_in_each_stratum(total, share):
    count = min(int(total * share), total - 1)
    starts, stops = np.array(sample_ranges(total, count)).T
    assert (stops - starts).sum() == count and len(starts) <= 64
    assert (np.diff([0, *np.stack([starts, stops], 1).ravel(), total]) >= 0).all()
    strata = np.arange(len(starts) + 1) * total // len(starts)
    assert (starts >= strata[:-1] - 1).all() and (stops <= strata[1:]).all()


def test_files_of_one_size_in_two_languages_are_both_sampled():
    files = np.array(sample_ranges(128 * 10**6, 640_000))[:, 0] // 10**6
    assert len(files) == 64 and 20 < (files % 2).sum() < 44


@settings(max_examples=20)
@given(st.lists(st.integers(1, 150), min_size=12, max_size=30), st.sampled_from([0.02, 0.3]), st.data())
def test_each_token_is_trained_on_or_held_out_and_training_sees_no_held_out_token(lengths, holdout, data):
    lengths, shape = (
        [40, *lengths, 40, 40],
        RowShape(9, data.draw(st.integers(0, 2)), True, data.draw(st.integers(0, 3))),
    )
    total, maker = sum(lengths), BorrowingMaker(shape)
    stores = {"a": counting_store(lengths), "b": counting_store(lengths, total)}
    sources = {name: {"files": name} for name in stores}
    order = {"block_rows": data.draw(st.sampled_from([1, 3])), "open_blocks": 16}
    loader = Loader(DataConfig(sources=sources, holdout=holdout, **order), stores, maker, batch_size=16, seed=0)

    steps = -(-max(map(len, loader.train_rows.values())) // 8)
    trained, seen = set(tokens_in(loader.training(1, steps))), maker.seen - {NO_TOKEN}
    owners = np.repeat(np.arange(2 * len(lengths)), lengths * 2)
    for token, other in maker.borrowed:
        assert len(other) and owners[token] not in owners[other] and (other // total == token // total).all()
    held_out = tokens_in(batch for batches in loader.validation(10**6).values() for batch in batches)
    assert len(held_out) == 2 * round(holdout * total)
    assert sorted([*trained, *held_out]) == list(range(2 * total))
    assert seen == trained


def mixed_loader(origin=None):
    data = DataConfig(validation={"set": {"files": "set"}}, holdout=0.1)
    stores = {"": counting_store([1000] * 100), "set": counting_store([1000] * 100, 100_000)}
    return Loader(data, stores, RawMaker(RowShape(8, 1)), batch_size=8, seed=0, origin=origin)


def test_a_validation_of_two_batches_spans_the_source_and_the_validation_set():
    for batches in mixed_loader().validation(16).values():
        assert {token % 100_000 // 20_000 for token in tokens_in(batches)} == set(range(5))


def test_a_run_keeps_the_ranges_that_it_stored():
    origin = mixed_loader().mixture.origin
    (key,) = origin.holdouts
    stored = dataclasses.replace(origin, holdouts={key: [(5, 5005), (70_000, 75_000)]})
    held_out = tokens_in(mixed_loader(stored).validation(10**6)[""])
    assert sorted(held_out) == [*range(5, 5005), *range(70_000, 75_000)]


@pytest.mark.parametrize("sentences", ["", ":250"])
def test_a_run_of_version_1_and_its_branch_keep_the_end_and_validate_on_its_first_rows(sentences):
    stored = json.loads(STORED_RUN.read_text())
    stored["sources"] = {"": mixed_loader().source_keys[""] + sentences}
    record = RunMetadata.from_json(stored, STORED_RUN)
    record = dataclasses.replace(record, origin=mixed_loader(record.origin).mixture.origin)
    again = RunMetadata.from_json(json.loads(json.dumps(record.to_json())), STORED_RUN)
    assert again.origin == record.origin
    for origin in (again.origin, branch_point(again, 3)):
        loader = mixed_loader(origin)
        assert list(loader.mixture.origin.holdouts.values()) == [[(90_000, 100_000)]]
        sets = loader.validation(16)
        assert tokens_in(sets[""]) == list(range(90_000, 90_128))
        assert tokens_in(sets["set"]) == list(range(100_000, 100_128))


@pytest.mark.parametrize("is_legacy", [False, True])
def test_only_a_run_of_version_1_goes_on_from_its_cached_store_when_a_file_comes_to_be_left_out(is_legacy, tmp_path):
    write(tmp_path / "text", {"a.txt": "a b c\n" * 50, "b.txt": "d e\n" * 50})
    overrides = [f"data.files={tmp_path}/text", f"run.dir={tmp_path}/run", f"run.cache_dir={tmp_path}/cache"]
    baseline = Baseline.of(blankverse.load_config("ngram-tiny", overrides))
    tokenizer, first = open_stores(baseline.config, ("bos", "eos"), None)
    key = source_key(first[""], 200, by_sentence=False)
    record = RunMetadata(baseline.config, tokenizer, {"": key}, BranchPoint(legacy_sources=(key,) if is_legacy else ()))
    (tmp_path / "text/b.txt").rename(tmp_path / "text/b.txt~")
    assert open_stores(baseline.config, ("bos", "eos"), record)[1][""].num_documents == (100 if is_legacy else 50)
