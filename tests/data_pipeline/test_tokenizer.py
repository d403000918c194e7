import io
from pydoc_data.topics import topics

import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from blankverse.data_pipeline.tokenizers.json_model import JsonTokenizer
from blankverse.data_pipeline.tokenizers.loader import read_tokenizer
from blankverse.data_pipeline.tokenizers.sentencepiece_model import SentencePieceTokenizer
from blankverse.data_pipeline.tokenizers.trainer import sample_passages, train_tokenizer
from blankverse.errors import UserError
from blankverse.huggingface.tokenizer import convert_tokenizer
from tests.data_pipeline.support import corpus_of

BOOK = "\n\n".join(topics.values())[:100_000]
PASSAGES = [BOOK[start : start + 2000] for start in range(0, len(BOOK), 2000)]
SPECIAL = ["mask", "eos", "<extra_id_1>", "<extra_id_0>"]


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer(PASSAGES, 800, SPECIAL)


def sentencepiece_model(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(BOOK.splitlines()), model_writer=model, vocab_size=500, minloglevel=2, **options
    )
    return model.getvalue()


@given(
    st.lists(
        st.text().filter(lambda text: "▁" not in text)
        | st.sampled_from([" ", "\r\n", "[MASK]", "</s>", "<unk>", "<extra_id_0>"])
    )
)
def test_any_text_survives_and_none_becomes_a_special_token(tokenizer, parts):
    text = "".join(parts)
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == tokenizer.render(ids) == text
    assert not set(ids) & set(tokenizer.special.values())


def test_the_size_is_an_upper_bound_that_includes_special_tokens(tokenizer):
    assert len(tokenizer) == 800
    assert tokenizer["<extra_id_0>"] == 799
    assert len(train_tokenizer(["one short line"], 800, SPECIAL)) < 400


def test_training_is_deterministic(tokenizer):
    assert train_tokenizer(PASSAGES, 800, SPECIAL).model == tokenizer.model


@pytest.mark.parametrize(
    "corpus", ["x", "没有空格的文字", "".join(map(chr, range(0x4E00, 0x5200))) + " the end" * 9000]
)
def test_odd_corpora_still_give_a_lossless_tokenizer(corpus):
    trained = train_tokenizer([corpus], 400, SPECIAL)
    assert len(trained) <= 400
    assert trained.decode(trained.encode(f"a b {corpus}")) == f"a b {corpus}"


def test_a_vocabulary_with_no_room_for_text_is_refused():
    with pytest.raises(UserError, match=r"--vocab-size 200 "):
        train_tokenizer(PASSAGES, 200, SPECIAL)


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "bpe"},
        {"model_type": "bpe", "add_dummy_prefix": False},
        {"model_type": "bpe", "split_by_whitespace": False},
        {"model_type": "bpe", "add_dummy_prefix": False, "remove_extra_whitespaces": False},
    ],
    ids=str,
)
def test_a_long_text_encodes_as_sentencepiece_encodes_it_whole(options):
    model = sentencepiece_model(**options)
    assert SentencePieceTokenizer(model).encode(BOOK).tolist() == sentencepiece.SentencePieceProcessor(
        model_proto=model
    ).encode(BOOK)


def pipeline_of(splitter, normalizer=None):
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    pipeline.pre_tokenizer, pipeline.normalizer = splitter, normalizer
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, special_tokens=["<unk>"], show_progress=False)
    pipeline.train_from_iterator(BOOK[:20_000].splitlines(), trainer)
    return pipeline


SPLITTERS = tokenizers.pre_tokenizers
PIPELINES = {
    "GPT-2": (lambda: pipeline_of(SPLITTERS.ByteLevel(add_prefix_space=False)), True),
    "BERT": (lambda: pipeline_of(SPLITTERS.BertPreTokenizer(), tokenizers.normalizers.BertNormalizer()), True),
    "T5": (lambda: pipeline_of(SPLITTERS.Metaspace()), True),
    "Llama 2": (
        lambda: convert_tokenizer(SentencePieceTokenizer(sentencepiece_model(model_type="bpe")), ((), ())),
        True,
    ),
    "tokens of several words": (lambda: pipeline_of(SPLITTERS.ByteLevel(use_regex=False)), False),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_long_text_encodes_as_its_pipeline_encodes_it_whole(name):
    make, can_be_cut = PIPELINES[name]
    pipeline, text = make(), BOOK + " привет мир" * 2000
    tokenizer = JsonTokenizer(pipeline.to_str(), {}, {})
    assert tokenizer.encode(text).tolist() == pipeline.encode(text, add_special_tokens=False).ids
    assert (len(tokenizer._chunks(text)) > 25) == can_be_cut


def test_a_tokenizer_encodes_like_its_export_and_like_itself_with_more_special_tokens(tokenizer):
    exported = JsonTokenizer.from_pipeline(convert_tokenizer(tokenizer, ((), ())), {}, {})
    assert exported.encodes_like(tokenizer) and tokenizer.encodes_like(tokenizer.with_special(["cls"]))
    assert not tokenizer.encodes_like(train_tokenizer(PASSAGES[1:9], 800, SPECIAL))
    uncased = exported.pipeline()
    uncased.normalizer = tokenizers.normalizers.Sequence([tokenizers.normalizers.Lowercase(), uncased.normalizer])
    assert not JsonTokenizer(uncased.to_str(), {}, {}).encodes_like(tokenizer)


def test_the_sample_is_bounded_and_reaches_across_a_corpus_that_it_does_not_read_whole(tmp_path):
    for index in range(20):
        lines = "".join(f"file {index} {'x' * 90}\n" for _ in range(1000))
        (tmp_path / f"{index}.txt").write_bytes(lines.encode() + b"\xff never reached")
    passages = sample_passages([corpus_of(tmp_path, split="line")], vocab_size=10)
    assert 9000 < sum(map(len, passages)) <= 10_000
    assert len({passage.split()[1] for passage in passages}) > 15


def test_a_given_model_keeps_its_ids_and_gains_only_what_it_lacks():
    given_model = SentencePieceTokenizer(
        sentencepiece_model(model_type="bpe", user_defined_symbols=["<mask>"], eos_piece="[END]")
    )
    (mask,) = given_model.encode("<mask>")[-1:]
    extended = given_model.with_special(["mask", "eos", "cls"])
    assert (extended["mask"], extended["eos"], extended["cls"], len(extended)) == (mask, 2, 500, 501)
    assert mask not in extended.encode("a <mask> b")
    assert extended.with_special(["cls"]).model == extended.model


@pytest.mark.parametrize("content", [b"", b'{"model": {}}', b"\x0a\x05\x0a\x03abc", None])
def test_a_file_that_is_no_model_is_refused(content, tmp_path):
    if content is not None:
        (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(UserError, match=r"data.tokenizer: .*tokenizer\.model"):
        read_tokenizer(tmp_path)
