"""Prefix LM and UL2, on both of their stacks."""

from collections import Counter

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blankverse.data_pipeline.rows import NO_TOKEN
from blankverse.errors import UserError
from blankverse.kernels.attention.masks import Mask
from blankverse.models.context import Context
from blankverse.objectives.device_half import tokens_of
from tests.objectives.test_span import splice
from tests.support import WORDS, Rig, random_documents, random_params, tiny_config

RIGS = {name: Rig(name, "data.seq_len=64") for name in ("prefix", "prefix decoder", "ul2", "ul2 decoder")}


def sides(rig, arrays):
    """Each example's given and predicted tokens."""
    for row in range(len(arrays["inputs"])):
        inputs, targets = rig.host.views({name: array[row] for name, array in arrays.items()}).values()
        for segment in range(1, inputs.segments.max(initial=0) + 1):
            source, target = (view.ids[view.segments == segment].tolist() for view in (inputs, targets))
            if "in_prefix" in arrays:
                whole = arrays["inputs"][row][arrays["segments"][row] == segment].tolist()
                assert whole == source + target[:-1] and source.pop(0) == rig.tokenizer["bos"]
            yield row, source, target


@pytest.mark.parametrize("name", RIGS)
@given(st.lists(st.integers(1, 90), min_size=1, max_size=20))
def test_the_two_sides_rebuild_the_text_and_what_is_lost_is_counted(name, lengths):
    rig, documents = RIGS[name], random_documents(lengths)
    windows = rig.loader(documents).train_rows[""]
    indices = np.arange(len(windows))
    batch, texts = rig.host.make_batch(windows.read(indices, indices, 0)), []
    for row, source, target in sides(rig, batch.arrays):
        if name.startswith("ul2"):
            mode = rig.objective.settings.denoisers[batch.arrays["denoisers"][row]].mode
            assert source.pop(0) == rig.tokenizer[{"R": "[NLU]", "X": "[NLG]", "S": "[S2S]"}[mode]]
        texts += splice(source, target) if name.startswith("ul2") else [one for one in source + target if one < WORDS]
    remaining = iter(np.concatenate(documents).tolist())
    assert all(token in remaining for token in texts)
    assert len(texts) + batch.counters.get("dropped_tokens", 0) == sum(lengths)


@pytest.mark.parametrize("name", ["prefix", "prefix decoder"])
def test_the_prefix_is_uniform_and_neither_part_is_empty(name):
    rig = Rig(name, "data.seq_len=8", "train.batch_size=7000")
    counts = Counter(sum(one < WORDS for one in source) for _, source, _ in sides(rig, rig.batch([[range(8)]] * 7000)))
    assert counts.keys() == set(range(1, 8)) and max(abs(count - 1000) for count in counts.values()) < 110


def test_a_prefix_decoder_sees_its_prefix_both_ways_and_never_an_answer():
    rig = Rig("prefix decoder")
    batch = rig.batch([random_documents([32])] * 8)
    mask = Mask("prefix", batch["segments"], batch["segments"], None, batch["in_prefix"])
    for allowed, seen, targets in zip(mask.dense(), batch["in_prefix"].sum(axis=1), batch["targets"], strict=True):
        assert allowed.sum() == 32 * 33 // 2 + seen * (seen - 1) // 2
        assert np.flatnonzero(targets != NO_TOKEN).tolist() == list(range(seen - 1, 32))

    row = np.abs(batch["in_prefix"].sum(axis=1) - 16).argmin()
    tokens = jax.tree.map(lambda array: np.stack([array[row]] * 3), tokens_of(batch))
    seen, abstract_model = tokens.in_prefix[0].sum(), rig.steps.abstract_model
    tokens.ids[[1, 2], [seen - 1, seen]] += 1
    logits = jax.jit(lambda params: abstract_model.bind(params).logits(tokens, context=Context()))(
        random_params(abstract_model)
    )
    assert np.abs(logits[1, 0] - logits[0, 0]).max() > 1e-3
    np.testing.assert_array_equal(logits[2, :seen], logits[0, :seen])


def test_each_denoiser_has_its_share_its_density_and_its_spans_in_one_shape():
    rig = Rig("ul2", "data.seq_len=512", "train.batch_size=1400")
    assert rig.host.row_shape.width == 510
    batch, found = rig.batch([random_documents([510])] * 1400), [[] for _ in range(7)]
    for row, source, target in sides(rig, batch):
        noise = sum(token < WORDS for token in target)
        found[batch["denoisers"][row]].append((noise, len(target) - noise - 1, source[-2] >= WORDS))
    assert all(abs(len(rows) - 200) <= 3 for rows in found)
    assert [set(rows) for rows in found[:6]] == [
        {(noise, spans, True)} for noise, spans in ((76, 25), (76, 10), (255, 85), (255, 32), (76, 1), (255, 4))
    ]
    assert np.mean(found[6], axis=0) == pytest.approx([510 / 4, 1, 1], rel=0.1)
    assert all(len(set(batch["denoisers"][first : first + 16])) == 7 for first in range(0, 1380, 16))


def test_weights_set_the_shares():
    listed = "[{mode: R, density: 0.15, mean_span: 3, weight: 3}, {mode: S, density: 0.25}]"
    batch = Rig("ul2", f"objective.denoisers={listed}", "train.batch_size=400").batch([])
    assert np.bincount(batch["denoisers"]) == pytest.approx([300, 100], abs=2)


def test_each_denoisers_loss_is_that_of_its_rows_alone_and_an_absent_one_is_not_logged():
    rig = Rig("ul2")
    params, batch = (
        random_params(rig.steps.abstract_model),
        rig.batch([random_documents([30], seed) for seed in range(5)]),
    )
    names = {f"ul2_loss/{rig.objective.settings.denoisers[at].name}": at for at in batch["denoisers"][:5]}
    figures = rig.evaluate(params, batch)
    assert {key for key in figures if "/" in key} == names.keys() and len(names) > 3
    for key, at in names.items():
        alone = batch | {"decoder_segments": batch["decoder_segments"] * (batch["denoisers"] == at)[:, None]}
        assert figures[key] == pytest.approx(rig.evaluate(params, alone)["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("data.seq_len=1024", "objective.sentinels=170"),
        ("objective.denoisers=[{mode: R, density: 0.1}]", "objective.denoisers.*mean_span"),
        ("objective.denoisers=[]", "objective.denoisers.*least 1"),
        ("objective.denoisers=[{mode: S, density: 0.1}, {mode: S, density: 0.1}]", "objective.denoisers.*twice"),
        ("model.preset=bert", "model.stack=encoder-decoder"),
    ],
)
def test_a_mixture_that_cannot_work_is_refused(setting, reason):
    with pytest.raises(UserError, match=reason):
        tiny_config("ul2", setting)
