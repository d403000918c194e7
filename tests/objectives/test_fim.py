import dataclasses
import functools
import json

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import blankverse
from blankverse import UserError
from blankverse.data_pipeline.fim import Fim, FimSettings
from blankverse.data_pipeline.loader import Loader
from blankverse.data_pipeline.sampling.mixture import BranchPoint
from blankverse.data_pipeline.stores.manifest import Manifest
from blankverse.data_pipeline.stores.store import FimRange, TokenStore
from blankverse.data_pipeline.tokenizers.json_model import JsonTokenizer
from blankverse.data_pipeline.tokenizers.sentencepiece_model import SentencePieceTokenizer
from blankverse.data_pipeline.tokenizers.tokenizer import FIM_ROLES, FIM_TOKENS
from blankverse.data_pipeline.tokenizers.trainer import train_tokenizer
from blankverse.huggingface.tokenizer import convert_tokenizer
from blankverse.objectives.causal.host import FimHost, RowFimSettings
from blankverse.storage.folders import Folder
from tests.huggingface.support import BOOK, PARTS, json_tokenizer, trained_pipeline
from tests.support import WORDS, Rig, assert_trees_close, cli, random_documents, raw_rows, store_of

KINDS = ["sentencepiece", "dummy prefix", "prepend", "metaspace", "byte-level", "prefix space"]
# SentencePiece reads a literal U+2581 as a space, before FIM sees it.
texts = st.lists(st.sampled_from([*sorted(set(PARTS) - {"▁"}), "<fim_middle>"]), min_size=1, max_size=12).map("".join)


@functools.cache
def tokenizer_of(kind):
    """All but the first and the fifth put a space before a text, each in its own way."""
    special = ["bos", "eos", *FIM_ROLES[:3]]
    if kind == "sentencepiece":
        return train_tokenizer(BOOK[:30_000].splitlines(), 500, special)
    if kind == "dummy prefix":
        proto = type(tokenizer_of("sentencepiece").proto).FromString(tokenizer_of("sentencepiece").model)
        proto.normalizer_spec.add_dummy_prefix = True
        return SentencePieceTokenizer(proto.SerializeToString())
    if kind in ("prepend", "metaspace"):
        pipeline = convert_tokenizer(tokenizer_of("dummy prefix"), ((), ()))
        if kind == "metaspace":
            pipeline.normalizer = None
            pipeline.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        pipeline = tokenizers.Tokenizer.from_str(trained_pipeline("byte-level"))
        pipeline.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=kind == "prefix space")
    return JsonTokenizer.from_pipeline(pipeline, {}, {}).with_special(special)


def undone(tokenizer, ids):
    """The layout, and the ids in their first order. None for a text that was not rearranged."""
    ids, (pre, suf, mid) = list(ids), (tokenizer[role] for role in FIM_ROLES[:3])
    if pre not in ids:
        return None, ids
    assert [ids.count(one) for one in (pre, suf, mid)] == [1, 1, 1]
    p, s, m = map(ids.index, (pre, suf, mid))
    if s < p:
        return "split", ids[p + 1 : m] + ids[m + 1 :] + ids[s + 1 : p]
    return "joined" if s == p + 1 else "psm", ids[p + 1 : s] + ids[m + 1 :] + ids[s + 1 : m]


def pieces(arrays, row):
    return [
        arrays["targets"][row, arrays["segments"][row] == one] for one in range(1, arrays["segments"][row].max() + 1)
    ]


@pytest.mark.parametrize("layout", ["joined", "split"])
@pytest.mark.parametrize("kind", KINDS)
@given(st.lists(texts, min_size=1, max_size=3), st.integers(0, 1000))
def test_undoing_a_row_gives_its_documents_byte_for_byte(kind, layout, documents, number):
    tokenizer = tokenizer_of(kind)
    host, encoded = (
        FimHost(RowFimSettings(fim_rate=1, spm_layout=layout), tokenizer, 900),
        tokenizer.encode_all(documents),
    )
    batch = host.make_batch(raw_rows(host.row_shape, [encoded], first_number=number))
    assert batch.counters == {"dropped_tokens": 0}
    for original, ids in zip(encoded, pieces(batch.arrays, 0), strict=True):
        found, restored = undone(tokenizer, ids[:-1])
        assert found in ("psm", "joined", layout) and ids[-1] == tokenizer["eos"] and len(ids) == len(restored) + 4
        assert tokenizer.decode(restored) == tokenizer.decode(original)
    is_start = batch.arrays["positions"][0] == 0
    real = batch.arrays["segments"][0] > 0
    expected = np.where(is_start, tokenizer["bos"], np.roll(batch.arrays["targets"][0], 1))
    np.testing.assert_array_equal(batch.arrays["inputs"][0, real], expected[real])


@pytest.mark.parametrize("kind", KINDS)
@given(st.lists(texts, max_size=4))
def test_undoing_a_prepared_document_gives_it_byte_for_byte(kind, documents):
    tokenizer = tokenizer_of(kind)
    fim = Fim(FimSettings(fim_rate=0.8), tokenizer)
    fim.check_tokenizer()
    for text, ids in zip(documents, fim.encode_documents(documents), strict=True):
        assert tokenizer.decode(undone(tokenizer, ids)[1]) == tokenizer.decode(tokenizer.encode(text))
        np.testing.assert_array_equal(ids, fim.encode_documents([text])[0])


@pytest.mark.parametrize("kind", ["sentencepiece", "byte-level"])
def test_a_character_that_a_rows_edge_cuts_keeps_its_bytes(kind):
    tokenizer = tokenizer_of(kind)
    host, ids = FimHost(RowFimSettings(fim_rate=1), tokenizer, 200), tokenizer.encode("日本語 🙂 é हिन्दी 👍🏽")
    windows = [ids[start:stop] for start in range(8) for stop in range(len(ids) - 8, len(ids) + 1)]
    arrays = host.make_batch(raw_rows(host.row_shape, [[window] for window in windows])).arrays
    for row, window in enumerate(windows):
        layout, restored = undone(tokenizer, pieces(arrays, row)[0][:-1])
        assert layout is not None
        spelt, expected = (b"".join(tokenizer.token_bytes[index] for index in one) for one in (restored, window))
        assert spelt == expected


def test_at_rate_0_the_batches_are_those_of_causal_lm():
    documents = random_documents(range(1, 80, 3))
    fim, causal = Rig("fim", "objective.fim_rate=0").loader(documents), Rig("causal").loader(documents)
    for step in (1, 5):
        assert_trees_close(fim.batch(step).arrays, causal.batch(step).arrays, 0)


def test_cuts_are_uniform_and_every_place_in_a_row_has_the_rate():
    rig, size = (
        Rig(
            "fim", "data.seq_len=64", "objective.fim_rate=0.7", "objective.spm_share=0.25", "objective.spm_layout=split"
        ),
        9,
    )
    arrays = rig.host.make_batch(raw_rows(rig.host.row_shape, [random_documents([size] * 4)] * 4000)).arrays
    layouts = np.array(
        [[undone(rig.tokenizer, ids[:-1])[0] or "" for ids in pieces(arrays, row)] for row in range(4000)]
    )
    np.testing.assert_allclose((layouts != "").mean(axis=0), 0.7, atol=0.025)
    assert (layouts[layouts != ""] == "split").mean() == pytest.approx(0.25, abs=0.015)
    middles = np.stack([(arrays["in_middle"] & (arrays["segments"] == one)).sum(axis=1) for one in range(1, 5)], 1)
    assert middles[layouts != ""].mean() == pytest.approx(size * (size + 2) / (3 * (size + 1)), abs=0.07)
    assert (middles[layouts != ""] == 0).mean() == pytest.approx(1 / (size + 1), abs=0.01)


@given(st.lists(st.integers(1, 70), min_size=1, max_size=30), st.integers(0, 99))
def test_trimming_is_counted_and_spares_the_end_of_a_middle(lengths, seed):
    rig = Rig("fim", "objective.fim_rate=0.8")
    windows = rig.loader([np.arange(length) for length in lengths]).train_rows[""]
    rows = windows.read(np.arange(len(windows)), np.arange(len(windows)), seed)
    batch = rig.host.make_batch(rows)
    kept = 0
    for ids in (ids for row in range(len(rows)) for ids in pieces(batch.arrays, row)):
        is_ended = ids[-1] == rig.tokenizer["eos"]
        layout, restored = undone(rig.tokenizer, ids[: len(ids) - is_ended])
        assert (layout is None or is_ended) and (np.diff(restored) == 1).all()
        kept += len(restored)
    assert kept + batch.counters["dropped_tokens"] == sum(lengths)


def test_each_source_has_its_own_rate_in_training_and_in_validation():
    mixture = "data.sources={code: {files: a}, prose: {files: b}}"
    rig = Rig("fim", mixture, "objective.fim_rate=0", "objective.fim_rates.code=1", "data.holdout=0.3")
    stores = {name: store_of(random_documents([200] * 3, seed)) for seed, name in enumerate(("code", "prose"))}
    loader = Loader(rig.config.data, stores, rig.host, batch_size=8, seed=0)
    arrays, pre = loader.batch(1).arrays, rig.tokenizer["fim_prefix"]
    np.testing.assert_array_equal((arrays["targets"] == pre).any(axis=1), arrays["row_sources"] == 0)
    held_out = {name: (batches[0].arrays["targets"] == pre).any() for name, batches in loader.validation(8).items()}
    assert held_out == {"code": True, "prose": False}
    with pytest.raises(UserError, match=r"objective\.fim_rates.* cod\b.* code\b"):
        blankverse.load_config("fim-tiny", [mixture, "objective.fim_rates.cod=1"])


@pytest.mark.parametrize("family", FIM_TOKENS)
def test_a_familys_sentinels_are_found_or_added_and_take_no_space(family):
    spellings, bare = FIM_TOKENS[family], json_tokenizer("byte-level")
    added = bare.with_special(FimSettings(fim_tokens=family).sentinels)
    assert [added.special_text(role) for role in FIM_ROLES[: len(spellings)]] == list(spellings)
    # As Qwen and DeepSeek publish them: in the vocabulary, but not marked as special.
    pipeline = bare.pipeline()
    pipeline.add_tokens(list(spellings[:3]))
    found = JsonTokenizer.from_pipeline(pipeline, bare.roles, {}).with_special(FimSettings().sentinels)
    assert len(found) == len(bare) + 3 and found["fim_middle"] == len(bare) + 2
    assert found["fim_middle"] not in found.encode(spellings[2])

    for tokenizer in (added, train_tokenizer(BOOK[:9000].splitlines(), 400, spellings)):
        prompt = f"{spellings[0]}if x: \n  {spellings[1]} y \n{spellings[2]}"
        expected = convert_tokenizer(tokenizer, ((), ())).encode(prompt).ids
        assert Fim(FimSettings(), tokenizer).prompt("if x: \n  ", " y \n").tolist() == expected
    host = FimHost(RowFimSettings(fim_rate=1), added, 32)
    (ids,) = pieces(host.make_batch(raw_rows(host.row_shape, [[added.encode("a b")]])).arrays, 0)
    assert added.render(ids[-1:]) == ("▁<EOT>" if family == "code-llama" else "<|endoftext|>")


@pytest.mark.parametrize("kind", ["WordPiece", "unigram"])
def test_a_tokenizer_that_loses_text_is_refused(kind):
    host = FimHost(RowFimSettings(), json_tokenizer(kind).with_special(FimHost.special_tokens(RowFimSettings())), 32)
    with pytest.raises(UserError, match=r"FIM.*character"):
        host.check_sample(raw_rows(host.row_shape, [[np.arange(WORDS, WORDS + 5)]]))


def test_prepare_rearranges_whole_documents_and_a_run_needs_its_sentinels(corpus, tmp_path):
    (tmp_path / "tokenizer.json").write_text(trained_pipeline("byte-level"), "utf-8")
    command = ["prepare", corpus, "--tokenizer", tmp_path / "tokenizer.json", "--out", tmp_path / "store"]
    refusal = cli(*command, "--spm-share", 1).stderr
    assert "--spm-share" in refusal and "--fim-rate" in refusal
    assert cli(*command, "--fim-rate", 0.5, "--spm-share", 0, "--fim-tokens", "qwen").exit_code == 0
    assert "--overwrite" in cli(*command, "--fim-rate", 0.9).stderr
    manifest = Manifest.find(Folder(str(tmp_path / "store")))
    tokenizer = manifest.tokenizer()
    layouts, documents = zip(*(undone(tokenizer, ids) for ids in manifest.open()), strict=True)
    assert list(map(tokenizer.decode, documents)) == [
        json.loads(line)["text"] for line in corpus.read_text().splitlines()
    ]
    assert 8 < layouts.count(None) < 22 and "split" not in layouts

    run = [f"data.files={tmp_path / 'store'}", f"run.dir={tmp_path / 'run'}", "--json"]
    targets = json.loads(cli("preview", "gpt-tiny", *run).stdout)["targets"]
    assert tokenizer.special["<|fim_middle|>"] in np.array(targets)
    run += [f"data.tokenizer={tmp_path / 'tokenizer.json'}"]
    assert "holds FIM" in cli("preview", "gpt-tiny", *run).stderr
    assert json.loads(cli("preview", "fim-tiny", *run).stdout)["targets"] == targets


def test_only_the_rows_of_a_rearranged_store_are_left_alone_except_by_a_run_of_version_1():
    rig = Rig("fim", "objective.fim_rate=1", "data.holdout=0")
    plain, other = (store_of([np.full(31 * 9, word)]) for word in (1, 2))
    rearranged = dataclasses.replace(other, rearranged=[FimRange(0, other.num_tokens, FimSettings())])
    stores = {"": TokenStore.concatenate([plain, rearranged])}

    def cut_words(origin):
        loader = Loader(rig.config.data, stores, rig.host, batch_size=32, seed=0, origin=origin)
        targets = loader.training(1, 1)[0].arrays["targets"]
        return set(targets[(targets == rig.tokenizer["fim_prefix"]).any(axis=1)].ravel()) & {1, 2}

    assert cut_words(None) == {1}
    assert cut_words(BranchPoint(legacy_sources=[f"{stores[''].fingerprint}:{stores[''].num_tokens}"])) == {1, 2}

    rig = Rig("fim", "data.sources={code: {files: a}}", "objective.fim_rates.code=0.9")
    with pytest.raises(UserError, match=r"objective.fim_rates.code.*--fim-rate"):
        Loader(rig.config.data, {"code": rearranged}, rig.host, batch_size=8, seed=0).check()


def test_a_run_and_its_export_ask_for_a_middle_in_the_layout_of_the_store(job, corpus, tmp_path, monkeypatch):
    (tmp_path / "tokenizer.json").write_text(trained_pipeline("byte-level"), "utf-8")
    layout = ["--fim-rate", 0.5, "--spm-share", 1, "--spm-layout", "split"]
    cli("prepare", corpus, "--tokenizer", tmp_path / "tokenizer.json", "--out", tmp_path / "store", *layout)
    run = blankverse.train(
        job(f"data.files={tmp_path / 'store'}", "data.vocab_size=32000", "train.steps=1", "data.holdout=0")
    ).run_dir
    prompts, prompt = [], Fim.prompt
    monkeypatch.setattr(Fim, "prompt", lambda *parts: prompts.append(prompt(*parts)) or prompts[-1])
    for model in (run, blankverse.export(run, tmp_path / "out").out):
        blankverse.generate(model, "a", suffix="b", max_new_tokens=1)
    spelt = [blankverse.load(run).tokenizer.render(ids) for ids in prompts]
    assert spelt == ["<fim_suffix>b<fim_prefix>a<fim_middle>"] * 2
