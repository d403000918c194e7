"""The host halves of the fine-tuning tasks, and their metrics and losses, against others' implementations."""

import random
import warnings
from collections import Counter

import hypothesis
import numpy as np
import pytest
import seqeval.metrics
import sklearn.metrics
import torch
from hypothesis import strategies

from blankverse.configs.data import DataConfig
from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.tokenizers.trainer import train_tokenizer
from blankverse.finetuning.classify import LabeledTexts
from blankverse.finetuning.device import QaDevice
from blankverse.finetuning.loader import ExampleLoader, ExampleSet
from blankverse.finetuning.metrics import score_answers, score_classes, score_regression, score_tags
from blankverse.finetuning.readers.squad import Question
from blankverse.finetuning.tag import TaggedSentence
from blankverse.finetuning.text2text import Text2TextExample
from blankverse.huggingface.tokenizer import convert_tokenizer
from blankverse.objectives.registry import get_host_class
from tests.huggingface.support import BOOK, json_tokenizer
from tests.support import assert_trees_close

WORDS = [*BOOK.split()[:400], "naïve", "日本語", "🙂"]
SETUPS = [("bert", "WordPiece"), ("bert", "ours"), ("xlnet", "ours"), ("gpt2", "byte-level"), ("t5", "unigram")]
each_setup = pytest.mark.parametrize(("preset", "kind"), SETUPS)


@pytest.fixture(scope="module")
def tokenizers():
    return {"ours": train_tokenizer([BOOK[:20_000]], 500, [])} | {
        kind: json_tokenizer(kind) for _, kind in SETUPS if kind != "ours"
    }


@pytest.fixture
def make_host(tokenizers):
    def make(task, preset, kind, seq_len=40, **settings):
        host = get_host_class(task).for_model(ModelConfig(preset=preset))
        settings = host.settings_schema(**settings)
        return host(settings, tokenizers[kind].with_special(host.special_tokens(settings)), seq_len)

    return make


def words(rng, max_count):
    return rng.choices(WORDS, k=rng.randint(1, max_count))


def predict(host, examples, make_logits):
    own = ExampleSet.pack(host, examples)
    return own.predict({"scores": make_logits(batch.arrays)} for batch in own.batches(3))


def rank(values):
    """Return each value's rank. Ties share the mean of theirs."""
    return [np.sum(values < value) + (np.sum(values == value) + 1) / 2 for value in values]


@hypothesis.given(strategies.integers(2, 4), strategies.randoms(use_true_random=False))
def test_glues_metrics_are_scikit_learns(classes, rng):
    labels, guesses = np.array([rng.choices(range(classes), k=9) for _ in range(2)])
    with warnings.catch_warnings(action="ignore"):
        expected = {
            "accuracy": sklearn.metrics.accuracy_score(labels, guesses),
            **({"f1": sklearn.metrics.f1_score(labels, guesses)} if classes == 2 else {}),
            "macro_f1": sklearn.metrics.f1_score(labels, guesses, average="macro"),
            "matthews": sklearn.metrics.matthews_corrcoef(labels, guesses),
        }
        correlations = {
            "pearson": np.nan_to_num(np.corrcoef(labels, guesses)[0, 1]),
            "spearman": np.nan_to_num(np.corrcoef(rank(labels), rank(guesses))[0, 1]),
            "squared_error": sklearn.metrics.mean_squared_error(labels, guesses),
        }
    assert score_classes(labels, guesses, num_classes=classes) == pytest.approx(expected)
    assert score_regression(labels, guesses) == pytest.approx(correlations)


@pytest.mark.parametrize(
    ("labels", "predictions", "expected"),
    [([1, 2, 3], [2, 2, 2], 0), ([2, 2], [1, 3], 0), ([1], [2], 0), ([1, 2], [4, 3], -1)],
)
@pytest.mark.filterwarnings("error")
def test_correlations_of_constant_or_few_values(labels, predictions, expected):
    metrics = score_regression(np.array(labels, float), np.array(predictions, float))
    assert [metrics["pearson"], metrics["spearman"]] == pytest.approx([expected] * 2)


@pytest.mark.parametrize("places", ["BI", "BIES"])
def test_entity_f1_is_seqevals(places):
    rng, tags = random.Random(0), ["O", "O", *(f"{place}-{kind}" for place in places for kind in ("PER", "A-B"))]
    for _ in range(100):
        labels = [rng.choices(tags, k=rng.randint(1, 9)) for _ in range(4)]
        guesses = [[tag if rng.random() < 0.7 else rng.choice(tags) for tag in sentence] for sentence in labels]
        with warnings.catch_warnings(action="ignore"):
            names = ("f1", "precision", "recall", "accuracy")
            expected = {name: getattr(seqeval.metrics, f"{name}_score")(labels, guesses) for name in names}
        assert score_tags(list(zip(labels, guesses, strict=True)), with_entities=True) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("answers", "prediction", "exact", "f1"),
    [
        (["The  White Whale."], "white whale", 1, 1),
        (["whale", "big grey whale"], "a grey, grey whale", 0, 2 / 3),
        (["theatre"], "the atre", 0, 0),
        (["whale"], "", 0, 0),
        ([], "", 1, 1),
        ([], "whale", 0, 0),
        ([".", "whale"], "", 0, 0),
    ],
)
def test_squads_metrics(answers, prediction, exact, f1):
    assert score_answers([(answers, prediction)]) == pytest.approx({"exact_match": exact, "f1": f1})


@each_setup
def test_an_input_is_what_the_exported_tokenizer_makes_of_it(make_host, preset, kind):
    host, rng = make_host("classify", preset, kind, labels=["a", "b"]), random.Random(0)
    exported = convert_tokenizer(host.tokenizer, host.framing)
    exported.enable_truncation(host.seq_len, strategy="longest_first")
    examples = [LabeledTexts([" ".join(words(rng, 14)) for _ in range(rng.randint(1, 2))], "b") for _ in range(200)]
    for example, piece in zip(examples, host.make_pieces(examples), strict=True):
        expected = exported.encode(*example.texts)
        assert piece.arrays["inputs"].tolist() == expected.ids
        assert host.stack != "encoder" or piece.arrays["types"].tolist() == expected.type_ids
        assert np.flatnonzero(piece.arrays["scored"]).tolist() == [0 if preset == "bert" else len(expected.ids) - 1]


@each_setup
def test_a_model_that_gives_its_targets_has_every_tag_right_however_long_the_sentence(make_host, preset, kind):
    labels, rng = ["O", "B-X", "I-X"], random.Random(0)
    host = make_host("tag", preset, kind, labels=labels)
    examples = [TaggedSentence(own := words(rng, 40), rng.choices(labels, k=len(own))) for _ in range(30)]
    examples.append(TaggedSentence(["x" * 99 + "é" * 99, "\u200b", "end"], ["B-X", "O", "B-X"]))

    predictions = predict(host, examples, lambda arrays: np.eye(3)[arrays["targets"]])

    assert [one["prediction"] for one in predictions] == [example.tags for example in examples]
    assert len(pieces := host.make_pieces(examples)) > len(examples)
    (piece,) = host.make_pieces([TaggedSentence(["Assertions", "are", "statements"], labels)])
    firsts = [
        host.tokenizer.render([index]).strip().lower() for index in piece.arrays["inputs"][piece.arrays["scored"]]
    ]
    assert all(
        first and word.startswith(first)
        for first, word in zip(firsts, ["assertions", "are", "statements"], strict=True)
    )
    assert max(len(piece.arrays["inputs"]) for piece in pieces) <= host.seq_len


@each_setup
def test_a_model_that_gives_its_targets_finds_every_answer_in_any_window(make_host, preset, kind):
    host, rng, examples = make_host("qa", preset, kind, 64, unanswerable=True), random.Random(0), []
    for number in range(40):
        before, answer = " ".join(words(rng, 60)) + " ", rng.choice(["statement", "the object", "naïve"])
        answers = [(len(before), answer)] if number % 4 else []
        examples.append(Question(str(number), "What?", f"{before}{answer} {' '.join(words(rng, 60))}", answers))

    predictions = predict(host, examples, lambda arrays: np.stack([arrays["is_start"], arrays["is_end"]], -1) * 1.0)

    assert [one["prediction"] for one in predictions] == [one.answers[0][1] if one.answers else "" for one in examples]
    assert len(host.make_pieces(examples)) > 3 * len(examples)


def test_the_loss_of_packed_questions_is_that_of_each_alone(make_host):
    host = make_host("qa", "bert", "WordPiece")
    examples = [
        Question("", "What?", "an object " * size, [(3, "object an")] if size > 1 else []) for size in (1, 2, 3, 4)
    ]
    own = ExampleSet.pack(host, examples)
    batch, scores = own.batches(4)[0].arrays, np.random.default_rng(0).normal(size=(4, 40, 2)).astype(np.float32)
    expected = 0
    for row, segment in {(row, batch["segments"][row, column]) for row, column in np.argwhere(batch["is_start"])}:
        alone = batch["segments"][row] == segment
        targets = torch.tensor([batch[name][row, alone].argmax() for name in ("is_start", "is_end")])
        expected += torch.nn.functional.cross_entropy(torch.tensor(scores[row, alone].T), targets).item()
    model = QaDevice(host.settings, ModelConfig(preset="bert"), 10)
    assert len(own) < model.counts(batch)["qa"] == 4
    assert model.task_losses(scores, batch).terms["qa"] == pytest.approx(expected)


def test_a_decoder_is_scored_on_the_target_alone_and_a_cut_one_does_not_end(make_host):
    host = make_host("text2text", "gpt2", "byte-level", target_len=6)
    short, long = host.make_pieces(
        [Text2TextExample("the object " * 30, "is"), Text2TextExample("a", "the object " * 30)]
    )
    eos, target = host.tokenizer["eos"], host.tokenizer.encode("is").tolist()
    assert short.arrays["inputs"].tolist() == [*short.notes, *target]
    assert short.arrays["targets"].tolist() == [-1] * (len(short.notes) - 1) + [*target, eos]
    assert len(short.notes) + 5 == host.seq_len
    assert eos not in long.arrays["targets"]


def test_an_epoch_has_each_example_once_in_full_rows_however_hosts_split_it(make_host):
    host, rng = make_host("regress", "bert", "WordPiece", 64), random.Random(0)
    examples = [LabeledTexts([" ".join(words(rng, 9))], float(number)) for number in range(400)]
    loader = ExampleLoader(DataConfig(holdout=0.1), {"": examples}, host, batch_size=4, seed=0)
    rows = len(loader.train_rows[""])
    batches = [loader.batch(step).arrays for step in range(1, rows + 1)]
    arrays = {name: np.concatenate([batch[name] for batch in batches]).reshape(4, rows, -1) for name in batches[0]}
    first, second = (arrays["targets"][epoch][arrays["scored"][epoch]].tolist() for epoch in (0, 1))
    held_out = [example.label for example in loader.validation_rows[""].examples]

    assert Counter(first + held_out) == Counter(second + held_out) == Counter(range(400))
    assert first != second
    assert len(held_out) == 40
    assert {label % 2 for label in held_out} == {label // 200 for label in held_out} == {0, 1}
    assert np.mean(arrays["segments"] > 0) > 0.92
    assert len({tuple(key) for key in arrays["row_keys"].reshape(-1, 2)}) == 4 * rows
    assert_trees_close(loader.batch(3, np.array([1, 3])).arrays, {name: x[1::2] for name, x in batches[2].items()}, 0)
