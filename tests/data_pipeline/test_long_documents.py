"""A long document gives the tokens that it would give whole, in memory that does not depend on its length."""

import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import tokenizers

from blankverse.configs.data import NewTokenizer
from blankverse.data_pipeline import preparation, sentences
from blankverse.data_pipeline.fim import FimSettings
from blankverse.data_pipeline.preparation import Preparation
from blankverse.data_pipeline.readers import long_text
from blankverse.data_pipeline.stores import manifest
from blankverse.data_pipeline.tokenizers import tokenizer as tokenizer_module
from blankverse.data_pipeline.tokenizers import vocabularies
from blankverse.data_pipeline.tokenizers.json_model import JsonTokenizer
from blankverse.data_pipeline.tokenizers.trainer import make_tokenizer, train_tokenizer
from blankverse.storage import folders
from blankverse.storage.folders import Folder
from tests.data_pipeline.support import corpus_of, write
from tests.huggingface.support import BOOK, json_tokenizer


def chinese(characters, seed=0):
    rng = random.Random(seed)
    words = ["".join(chr(0x4E00 + rng.randrange(60)) for _ in range(rng.randint(1, 3))) for _ in range(200)]
    return "".join(rng.choices([*words, *["。", "\uff0c", "。\n", "2024"] * 8], k=characters))[:characters]


TEXT = chinese(20_000) + BOOK[:9000] + chinese(9000).replace("。", "").replace("\uff0c", "").replace("\n", "")


def joining_words():
    """It also puts a space before a text, and strips its ends."""
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = tokenizers.normalizers
    pipeline.normalizer = steps.Sequence([steps.Strip(), steps.Prepend(" ")])
    pipeline.train_from_iterator(TEXT.splitlines(), tokenizers.trainers.BpeTrainer(vocab_size=900, show_progress=False))
    return JsonTokenizer(pipeline.to_str(), {}, {})


def tokenizer_of(kind):
    if kind in ("bpe", "unigram", "byte-bpe", "wordpiece"):
        return train_tokenizer(TEXT.splitlines(), 700, (), kind=kind)
    if kind in ("T5", "joining words"):
        return json_tokenizer("unigram") if kind == "T5" else joining_words()
    return vocabularies.count_vocabulary([TEXT], kind, 700, (), min_count=2)


KINDS = "bpe,unigram,byte-bpe,wordpiece,words,words-and-marks,words-or-bytes,characters,letters,T5,joining words"


@pytest.mark.parametrize("kind", KINDS.split(","))
def test_text_without_spaces_is_encoded_in_windows_as_the_library_encodes_it_whole(kind, monkeypatch):
    tokenizer, sizes = tokenizer_of(kind), []
    encode = tokenizer._encode_whole
    (whole,) = encode([TEXT])
    monkeypatch.setattr(tokenizer_module, "_WINDOW_CHARACTERS", 1000)
    monkeypatch.setattr(tokenizer, "_encode_whole", lambda texts: sizes.extend(map(len, texts)) or encode(texts))
    windows = tokenizer_module.encode_chunked(tokenizer, [long_text.iter_chunks(TEXT, 777)])
    assert np.concatenate([ids for ids, _ in windows]).tolist() == whole.tolist()
    assert max(sizes) < 2500


@pytest.mark.parametrize(
    ("settings", "fim"),
    [
        ({}, None),
        ({"sentences": "lines", "split": "file"}, None),
        ({"split": "paragraph"}, None),
        ({}, FimSettings(fim_rate=0)),
        ({}, FimSettings(fim_rate=1, spm_share=0)),
        ({"split": "paragraph"}, FimSettings(fim_rate=1, spm_share=1, spm_layout="split")),
    ],
)
def test_a_store_does_not_depend_on_which_documents_were_streamed(settings, fim, tmp_path, monkeypatch):
    write(tmp_path / "text", {"a.txt": "Short.", "b.txt": f"\ufeff\n \n{TEXT}\n\n{TEXT} \n\n", "c.txt": "So. Short."})
    tokenizer, stores = tokenizer_of("bpe"), []
    for longest in (10**6, 5000):
        for module in (long_text, preparation):
            monkeypatch.setattr(module, "MAX_STRING_LENGTH", longest)
        monkeypatch.setattr(folders, "_MAX_BYTES_IN_MEMORY", longest)
        monkeypatch.setattr(manifest, "_SPOOL_BYTES", longest)
        Preparation(corpus_of(tmp_path / "text", **settings), tokenizer, fim).run(Folder(f"{tmp_path}/{longest}"))
        stores.append({path.name: path.read_bytes() for path in tmp_path.glob(f"{longest}/**/*.*")})
    assert stores[0] == stores[1] and len(stores[0]) > 5


@pytest.mark.parametrize("fim", [None, FimSettings(fim_rate=1)])
def test_preparing_and_verifying_take_no_more_memory_for_a_longer_document(fim, tmp_path, monkeypatch):
    sizes = {long_text: "MAX_STRING_LENGTH", preparation: "MAX_STRING_LENGTH", sentences: "_BLOCK_TOKENS"}
    sizes |= {manifest: "_SPOOL_BYTES", folders: "_MAX_BYTES_IN_MEMORY"}
    for module, name in sizes.items():
        monkeypatch.setattr(module, name, 20_000)
    monkeypatch.setattr(tokenizer_module, "batch_texts", lambda texts: ([text] for text in texts))
    tokenizer, peaks = tokenizer_of("bpe"), []
    for characters in (1_200_000, 2_400_000):
        write(tmp_path, {"a.txt": chinese(characters)})
        job, folder = Preparation(corpus_of(tmp_path / "a.txt"), tokenizer, fim), Folder(f"{tmp_path}/{characters}")
        tracemalloc.start()
        assert job.run(folder).contents == job.run(folder, overwrite=True).contents
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 400_000


@pytest.mark.parametrize("kind", ["bpe", "words", "characters"])
def test_training_a_tokenizer_takes_no_more_memory_for_a_longer_document(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(long_text, "MAX_STRING_LENGTH", 10_000)
    for name in ("_COUNTER_BYTES", "_CHARACTERS_PER_CHECK"):
        monkeypatch.setattr(vocabularies, name, 50_000)
    peaks = []
    for characters in (400_000, 1_200_000):
        write(tmp_path, {"a.txt": chinese(characters)})
        corpus = corpus_of(tmp_path)
        tracemalloc.start()
        make_tokenizer([corpus], NewTokenizer(vocab_size=350, kind=kind), ())
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 400_000


def test_words_are_counted_across_chunks_and_the_common_ones_survive_pruning(monkeypatch):
    rng = random.Random(0)
    words = [f"w{int(rng.paretovariate(0.5))}" for _ in range(20_000)]
    for name, value in {"_MAX_WORD_LENGTH": 50, "_CHARACTERS_PER_CHECK": 500, "_COUNTER_BYTES": 5000}.items():
        monkeypatch.setattr(vocabularies, name, value)
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE())
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    assert vocabularies._count_pieces(pipeline, [" ".join(words)], 10**9) == Counter(words)
    pruned = vocabularies._count_pieces(pipeline, [" ".join(words)], 20_000)
    assert len(pruned) < 200 < len(set(words)) and pruned.most_common(20) == Counter(words).most_common(20)
