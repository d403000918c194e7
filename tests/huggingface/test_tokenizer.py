import io
import random
from pydoc_data.topics import topics

import pytest
import sentencepiece
import transformers

from blankverse.data_pipeline.tokenizer import Tokenizer
from blankverse.data_pipeline.tokenizer_training import train_tokenizer
from blankverse.huggingface.writing import write_tokenizer
from tests.support import tiny_config

BOOK = "\n\n".join(topics.values())[:150_000]
SPECIAL = ["cls", "sep", "mask", "eos", "pad", "<extra_id_1>", "<extra_id_0>"]
PARTS = [
    *(" ", "  ", "\t", "\n", "\r\n", "the", " object", "Class", "don't", "3.14", "____", "==", "\\", "\x00", "\x7f"),
    *("é", "ß", "日本語", "हिन्दी", "🙂", "👍🏽", "\u00a0", "ﬁ", "▁", "<0x41>", "[MASK]", "<s>", "</s>", "<extra_id_0>"),
]


def awkward_strings(count=200):
    rng = random.Random(0)
    return ["", *("".join(rng.choices(PARTS, k=rng.randint(1, 8))) for _ in range(count))]


def given_tokenizer(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(BOOK.splitlines()), model_writer=model, vocab_size=700, minloglevel=2, **options
    )
    return Tokenizer(model.getvalue()).with_special(SPECIAL)


KINDS = {
    "trained on first use": lambda: train_tokenizer([BOOK], 900, SPECIAL),
    "BPE as Llama's": lambda: given_tokenizer(
        model_type="bpe", byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False
    ),
    "BPE with the defaults": lambda: given_tokenizer(model_type="bpe"),
    "BPE with user symbols": lambda: given_tokenizer(model_type="bpe", user_defined_symbols=["[MASK]", "==", "____"]),
    "unigram with the defaults": lambda: given_tokenizer(model_type="unigram"),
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
    for text in [*awkward_strings(), BOOK]:
        ids = theirs(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        assert ids == ours.encode(text).tolist(), repr(text[:80])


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
    ours = KINDS["trained on first use"]()
    theirs = export(ours, tmp_path)
    for text in awkward_strings():
        assert theirs.decode(ours.encode(text).tolist()) == text.replace("▁", " ")
