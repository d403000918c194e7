import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blankverse
from blankverse.data_pipeline import sentences as sentences_module
from blankverse.data_pipeline.rows import RowShape
from blankverse.data_pipeline.sampling.stream import Stream
from blankverse.data_pipeline.sampling.windows import Windows, read_rows
from blankverse.data_pipeline.sentences import DocumentEncoder
from blankverse.data_pipeline.stores.manifest import store_in_memory
from blankverse.data_pipeline.stores.megatron import open_megatron
from blankverse.data_pipeline.stores.store import TokenStore
from blankverse.data_pipeline.tokenizers.trainer import train_tokenizer
from blankverse.errors import UserError
from tests.data_pipeline.support import write_megatron
from tests.huggingface.support import BOOK, edge_case_strings, json_tokenizer
from tests.support import cli, random_documents, word_tokenizer

KINDS = ["WordPiece", "byte-level", "unigram", "SentencePiece"]
SENTENCES = [
    "It cost 3.50 at the shop of Mr. Smith (a friend of A. C. Cole).",
    "Was that much?",
    "(It was not!)",
    "So said I.",
    "Mrs. Cole did not.",
    "Then, at last... Nothing",
]


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request):
    if request.param == "SentencePiece":
        return train_tokenizer(BOOK.splitlines(), 700, ())
    return json_tokenizer(request.param)


def sentences_of(tokenizer, text, how=None):
    (ids,), starts = DocumentEncoder(tokenizer, how)([text])
    return ["".join(tokenizer.decode(one).lower().split()) for one in np.split(ids, np.flatnonzero(starts)[1:])]


def squeezed(sentences):
    return ["".join(text.lower().split()) for text in sentences]


@pytest.mark.parametrize("separator", [" ", "  ", "\n"])
def test_sentences_end_at_stops_but_not_in_numbers_or_after_titles_and_initials(tokenizer, separator):
    expected = [*SENTENCES[:-1], *SENTENCES[-1].rsplit(" ", 1)]
    assert sentences_of(tokenizer, separator.join(SENTENCES)) == squeezed(expected)


@pytest.mark.parametrize("kind", ["byte-level", "SentencePiece"])
def test_quotes_stay_with_their_sentences_and_layout_ends_them(kind):
    tokenizer = train_tokenizer(BOOK.splitlines(), 700, ()) if kind == "SentencePiece" else json_tokenizer(kind)
    expected = [
        "A title\n\n",
        '"Why?" he said. ',
        '"Because." ',
        "It is\n  wrapped,\n  and so:\n",
        "    x = f(1)\n",
        "    y",
    ]
    assert sentences_of(tokenizer, "".join(expected)) == squeezed(expected)


LOWER = ["it cost 3.50 at the shop of mr. smith.", "was that much?", "not for j. c. cole!", "so it goes."]
WITHOUT_CAPITALS = {
    "lower-cased": LOWER,
    "tokenized": ["it cost 3.50 at mr . smith 's ( a shop ) .", "was that much ?", "so it goes ."],
    "with placeholders": ["it rose N points .", "N were sold to <UNK> .", "so it goes ."],
    "truecased": ["they met Smith in Paris .", "it was dark .", "Cole was not ."] * 6,
}


@pytest.mark.parametrize("form", WITHOUT_CAPITALS)
@pytest.mark.parametrize("separator", [" ", "\n"])
def test_sentences_are_found_in_text_that_does_not_capitalise_them(tokenizer, form, separator):
    text = separator.join(WITHOUT_CAPITALS[form])
    assert sentences_of(tokenizer, text) == [sentences_of(tokenizer, one, "lines")[0] for one in WITHOUT_CAPITALS[form]]


def test_a_small_letter_continues_a_sentence_in_cased_text_and_in_code():
    tokenizer, code = json_tokenizer("byte-level"), "from . import a. b"
    assert len(sentences_of(tokenizer, "Add approx. ten figs, pears etc. and stir. Then wait.")) == 2
    assert len(sentences_of(tokenizer, "well... stir it. then wait.")) == 2
    assert DocumentEncoder(tokenizer, None, is_code=True)([code]).sentence_starts.sum() == 1


SCRIPTS = {
    "Chinese": ["今天下雨。", "你来吗\uff1f", "好\uff01", "走吧\uff0e", "再见"],
    "Hindi": ["यह घर है। ", "वह कहाँ है? ", "ठीक॥ ", "चलो"],
    "Urdu": ["یہ گھر ہے\u06d4 ", "وہ کہاں ہے؟ ", "چلو"],
    "Amharic": ["ይህ ቤት ነው። ", "የት ነው፧ ", "እሺ"],
    "Georgian": ["ეს სახლია. ", "სად არის? ", "კარგი"],
    "Korean": ["비가 온다. ", "잘 가. ", "좋아"],
}


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("kind", ["bpe", "byte-bpe"])
@pytest.mark.parametrize("is_known", [False, True])
def test_sentences_are_found_in_scripts_without_case_even_if_their_stops_are_bytes(script, kind, is_known):
    text = "".join(SCRIPTS[script])
    tokenizer = train_tokenizer(["The ship"] + [*text, *text] * is_known, 300, (), kind=kind)
    assert sentences_of(tokenizer, text) == squeezed(SCRIPTS[script])


@pytest.mark.parametrize("how", [None, "lines"])
def test_a_long_document_gets_the_same_tokens_and_sentences_block_by_block(tokenizer, how, monkeypatch):
    monkeypatch.setattr(sentences_module, "_BLOCK_TOKENS", 3000)
    text, encode = BOOK[:40_000] + BOOK[:40_000].lower(), DocumentEncoder(tokenizer, how)
    blocks, ((ids,), starts) = list(encode.in_blocks(text)), encode([text])
    assert len(blocks) > 5
    assert [np.concatenate(one).tolist() for one in zip(*blocks, strict=True)] == [ids.tolist(), starts.tolist()]


def test_lines_are_taken_as_they_are_and_read_as_running_text(tokenizer):
    lines = ["it has. Two stops", "and this none", "The end"]
    assert sentences_of(tokenizer, " \r\n\n".join(lines), "lines") == squeezed(lines)
    assert (
        DocumentEncoder(tokenizer, "lines")(["\n".join(lines)]).documents[0].tolist()
        == tokenizer.encode(" ".join(lines)).tolist()
    )


def test_a_documents_sentences_do_not_depend_on_its_neighbours(tokenizer):
    rng, parts = random.Random(0), [".", "?", ")", '"', " Mr", "M", "r", " A", "A", "1", "a", ",", " ", "\n", "。"]
    texts = edge_case_strings() + ["".join(rng.choices(parts, k=rng.randint(0, 6))) for _ in range(2000)]
    encode = DocumentEncoder(tokenizer, None)
    documents, starts = encode(texts)
    assert [ids.tolist() for ids in documents] == [tokenizer.encode(text).tolist() for text in texts]
    assert starts.tolist() == [mark for text in texts for mark in encode([text]).sentence_starts]


@given(st.lists(st.lists(st.integers(1, 9), min_size=2, max_size=5), min_size=1, max_size=6), st.data())
def test_rows_have_the_sentences_of_our_stores_and_of_megatrons(tmp_path_factory, documents, data):
    tokenizer, prefix = word_tokenizer(["bos", "eos"]), tmp_path_factory.mktemp("pairs") / "pair"
    before, after = ([tokenizer[name]] * data.draw(st.booleans()) for name in ("bos", "eos"))
    sentences = [[ids.tolist() for ids in random_documents(lengths)] for lengths in documents]
    write_megatron(prefix, [[before + first, *others, last + after] for first, *others, last in sentences])
    marks = [at == 0 for lengths in documents for length in lengths for at in range(length)]
    ours = store_in_memory([np.concatenate(one) for one in sentences], len(tokenizer), np.array(marks))
    store = TokenStore.concatenate([ours, open_megatron(f"{prefix}.idx", tokenizer)])
    shape = RowShape(data.draw(st.integers(1, 30)), data.draw(st.integers(0, 3)))
    windows = Windows(Stream(store, shape.gap, sentences=True), shape, 0, store.num_tokens)
    rows = windows.read(*[np.arange(len(windows))] * 2, 0)
    assert rows.sentence_starts[rows.is_text].tolist() == marks * 2 and rows.sentence_starts.sum() == 2 * sum(marks)


@given(st.lists(st.lists(st.integers(1, 12), min_size=1, max_size=5), min_size=1, max_size=6), st.data())
def test_a_row_with_slack_is_the_plain_row_between_its_cuts(documents, data):
    shape = RowShape(data.draw(st.integers(9, 20)), data.draw(st.integers(0, 3)), True, data.draw(st.integers(1, 4)))
    marks = [[at == 0 for length in lengths for at in range(length)] for lengths in documents]
    store = store_in_memory(random_documents(map(len, marks)), 99, np.concatenate(marks))
    stream, can_cut = (
        Stream(store, shape.gap, sentences=True),
        [one for own in marks for one in own + [True] * shape.gap],
    )
    edges = [*range(0, len(can_cut), shape.width - shape.slack)]
    found = [next((at for at in range(edge, edge - shape.slack - 1, -1) if can_cut[at]), None) for edge in edges]
    cuts = np.array([edge if at is None else at for edge, at in zip(edges, found, strict=True)] + [len(can_cut)] * 2)

    windows, indices = Windows(stream, shape, 0, store.num_tokens), np.arange(len(edges) + 1)
    rows, plain = windows.read(indices, indices, 0), windows.locate(indices)._replace(starts=cuts[:-1], stops=cuts[1:])
    expected = read_rows(stream, RowShape(shape.width, shape.gap), plain, indices, indices, 0)
    for name in ("tokens", "segments", "sentence_starts", "previous"):
        np.testing.assert_array_equal(getattr(rows, name), getattr(expected, name), name, strict=True)
    assert rows.is_cut.tolist() == [at is None for at in found[1:]] + [False] * 2


def test_megatron_files_without_sentences_are_refused(tmp_path):
    write_megatron(tmp_path / "whole", [[range(9)], [range(9)]])
    stream = Stream(open_megatron(f"{tmp_path}/whole.idx", word_tokenizer()), 0, sentences=True)
    with pytest.raises(UserError, match="--split-sentences"):
        stream.read(np.array([0]), np.array([4]))


def test_prepare_takes_a_sentence_a_line_and_a_run_notices_other_sentences(job, tmp_path):
    (tmp_path / "text.txt").write_text("the object. A class\nit is\nso\n\nand a second\nof two\n" * 20)
    for name, content in json_tokenizer("WordPiece").files().items():
        (tmp_path / name).write_bytes(content)

    def prepare(name, *flags):
        done = cli(
            "prepare", tmp_path / "text.txt", "--tokenizer", tmp_path, "--out", tmp_path / name, *flags, "--json"
        )
        return json.loads(done.stdout)

    by_line, found = prepare("lines", "--sentences", "lines"), prepare("found", "--split", "paragraph")
    assert (by_line["documents"], by_line["sentences"], found["sentences"]) == (21, 100, 41)
    assert by_line["fingerprint"] == found["fingerprint"]
    blankverse.train(job(f"data.files={tmp_path}/lines", "data.vocab_size=32000", "train.steps=1", objective="sop"))
    with pytest.raises(UserError, match="other text"):
        blankverse.train(job(f"data.files={tmp_path}/found", "data.vocab_size=32000", "train.steps=2", objective="sop"))
