import io

import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers

from blankverse.data_pipeline.tokenizers.loader import read_tokenizer, tokenizer_from_json
from blankverse.data_pipeline.tokenizers.sentencepiece_model import SentencePieceTokenizer
from blankverse.data_pipeline.tokenizers.trainer import train_tokenizer
from blankverse.errors import UserError
from blankverse.huggingface.writer import write_tokenizer
from tests.huggingface.support import BOOK, edge_case_strings, json_tokenizer
from tests.support import tiny_config

SPECIAL = ["cls", "sep", "mask", "eos", "pad", "<extra_id_1>", "<extra_id_0>"]


def given_tokenizer(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(BOOK.splitlines()), model_writer=model, vocab_size=700, minloglevel=2, **options
    )
    return SentencePieceTokenizer(model.getvalue()).with_special(SPECIAL)


KINDS = {
    **{
        f"trained as {kind}": lambda kind=kind: train_tokenizer(BOOK.splitlines(), 900, SPECIAL, kind=kind)
        for kind in ("bpe", "unigram", "byte-bpe", "wordpiece")
    },
    "BPE as Llama's": lambda: given_tokenizer(
        model_type="bpe", byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False
    ),
    "BPE with the defaults": lambda: given_tokenizer(model_type="bpe"),
    "BPE with user symbols": lambda: given_tokenizer(model_type="bpe", user_defined_symbols=["[MASK]", "==", "____"]),
    "unigram with the defaults": lambda: given_tokenizer(model_type="unigram"),
    "WordPiece": lambda: json_tokenizer("WordPiece").with_special(SPECIAL),
    "byte-level BPE": lambda: json_tokenizer("byte-level").with_special(SPECIAL),
    "unigram JSON": lambda: json_tokenizer("unigram").with_special(SPECIAL),
    "unigram with bytes": lambda: given_tokenizer(model_type="unigram", byte_fallback=True),
}


def export(tokenizer, folder):
    write_tokenizer(folder, tokenizer, (["cls"], ["sep"]), tiny_config("mlm").sized_model())
    return transformers.AutoTokenizer.from_pretrained(folder, model_max_length=10**9)


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    ours = KINDS[request.param]()
    return ours, export(ours, tmp_path_factory.mktemp("tokenizer"))


def test_autotokenizer_gives_our_ids(pair):
    ours, theirs = pair
    assert len(theirs) == len(ours)
    for text in [*edge_case_strings(), BOOK]:
        ids = theirs(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        assert ids == ours.encode(text).tolist(), repr(text[:80])


def test_no_text_becomes_a_special_token(pair):
    ours, _ = pair
    ids = set(np.concatenate(ours.encode_all([*edge_case_strings(), *ours.special])).tolist())
    assert ids & set(ours.special.values()) <= {ours.find("unk")}


def test_a_tokenizer_comes_back_from_its_record_its_files_and_its_export(pair, tmp_path):
    ours, theirs = pair
    for name, content in ours.files().items():
        (tmp_path / name).write_bytes(content)
    assert read_tokenizer(tmp_path).fingerprint == tokenizer_from_json(ours.to_json()).fingerprint == ours.fingerprint
    again = read_tokenizer(theirs.name_or_path)
    assert [again[name] for name in SPECIAL] == [ours[name] for name in SPECIAL]
    for text in edge_case_strings():
        assert again.encode(text).tolist() == ours.encode(text).tolist()


def test_a_preview_spells_words_with_their_spaces(pair):
    ours, _ = pair
    assert ours.render(ours.encode("the object is")[1:]) == " object is"
    assert ours.special_text("mask") in ours.render([ours["mask"]])


def test_a_prompt_is_framed_and_its_special_tokens_stand_for_whole_words(pair):
    ours, theirs = pair
    words = ours.encode("the object is").tolist()
    assert len(words) == 3
    for name, spelling in (("mask", theirs.mask_token), ("<extra_id_0>", "<extra_id_0>")):
        assert theirs(f"the {spelling} is")["input_ids"] == [ours["cls"], words[0], ours[name], words[2], ours["sep"]]
    assert theirs.decode([ours["<extra_id_0>"]]) == "<extra_id_0>"
    assert theirs("the", "is")["token_type_ids"] == [0, 0, 0, 1, 1]
    assert theirs.decode(theirs("the object is")["input_ids"], skip_special_tokens=True) == "the object is"


def test_a_trained_tokenizer_decodes_to_the_same_text(tmp_path):
    ours = KINDS["trained as bpe"]()
    theirs = export(ours, tmp_path)
    for text in edge_case_strings():
        assert theirs.decode(ours.encode(text).tolist()) == text.replace("▁", " ")


@pytest.mark.parametrize(("kind", "their_class"), [("WordPiece", "BertTokenizer"), ("byte-level", "GPT2Tokenizer")])
def test_a_bare_vocabulary_is_read_as_its_class_reads_it(kind, their_class, tmp_path):
    json_tokenizer(kind).pipeline().model.save(str(tmp_path))
    ours, theirs = read_tokenizer(tmp_path), getattr(transformers, their_class).from_pretrained(tmp_path)
    assert ours.encode(BOOK[:9000]).tolist() == theirs(BOOK[:9000], add_special_tokens=False)["input_ids"]
    assert set(ours.special) == set(theirs.all_special_tokens)


def test_a_files_own_truncation_and_padding_never_touch_the_corpus(tmp_path):
    pipeline = json_tokenizer("WordPiece").pipeline()
    whole = pipeline.encode(BOOK[:900], add_special_tokens=False).ids
    pipeline.enable_truncation(16)
    pipeline.enable_padding(length=16)
    pipeline.save(str(tmp_path / "mine.json"))
    assert [len(ids) for ids in read_tokenizer(tmp_path / "mine.json").encode_all([BOOK[:900], "the"])] == [
        len(whole),
        1,
    ]


def test_a_bare_roberta_keeps_its_framing_and_its_added_tokens(tmp_path):
    built = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    built.train_from_iterator(BOOK.splitlines(), vocab_size=300, special_tokens=special, show_progress=False)
    built.save_model(str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "roberta"}')
    (tmp_path / "added_tokens.json").write_text('{"covid19": 300}')
    ours = read_tokenizer(tmp_path)
    assert ours.framing == (("<s>",), ("</s>",))
    assert [0, *ours.encode("the covid19"), 2] == transformers.AutoTokenizer.from_pretrained(tmp_path)("the covid19")[
        "input_ids"
    ]


@pytest.mark.parametrize(
    ("name", "content"), [("config.json", '{"model_type": "albert"}'), ("added_tokens.json", '{"<|end|>": 9000}')]
)
def test_a_sentencepiece_model_that_is_not_the_whole_tokenizer_is_refused(name, content, tmp_path):
    (tmp_path / "spiece.model").write_bytes(given_tokenizer().model)
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=r"spiece\.model.*tokenizer\.json"):
        read_tokenizer(tmp_path)


def test_a_bare_sentencepiece_model_keeps_its_chat_template_through_a_record(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(given_tokenizer().model)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    stored = tokenizer_from_json(read_tokenizer(tmp_path).with_special(["<new>"]).to_json())
    (tmp_path / "out").mkdir()
    chat = [{"role": "user", "content": "hi"}]
    assert export(stored, tmp_path / "out").apply_chat_template(chat, tokenize=False) == "hi!"
