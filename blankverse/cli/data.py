"""The commands that turn text into tokens: `tokenizer train`, `tokenizer extend` and `prepare`."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated, cast

import typer

from blankverse.cli.arguments import AsJson, OutFolder
from blankverse.cli.output import print_json, show_logs
from blankverse.configs.data import DocumentSplit, FilesConfig, Format, Kind, NewTokenizer, Sentences, Subwords
from blankverse.configs.validation import validate_flags
from blankverse.data_pipeline.fim import FimFamily, FimSettings, SpmLayout
from blankverse.errors import UserError, refuse_flags
from blankverse.objectives.registry import all_special_tokens
from blankverse.storage import datasets
from blankverse.storage.files import check_unused, staged_folder
from blankverse.storage.io_errors import is_url

Files = Annotated[
    list[str], typer.Argument(metavar="FILES...", help="Text files, folders, globs, URLs or dataset:// names.")
]
FileFormat = Annotated[Format | None, typer.Option(help="The format of all files. Default: by extension.")]
TextSplit = Annotated[DocumentSplit | None, typer.Option(help="How to split plain text into documents. Default: file.")]
TextField = Annotated[str | None, typer.Option(metavar="NAME", help="The field or column that holds the text.")]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="The encoding of non-UTF-8 files, such as latin-1.")]
SkipBad = Annotated[bool, typer.Option("--skip-bad", help="Skip and count invalid records and corrupt files.")]
MaxCharacters = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="The maximum length of a record. Default: 100 million.")
]

# Word and character vocabularies are counted over the whole corpus, so their sample serves only for the statistics.
_STATISTICS_SAMPLE = 10**6
_EXTENSION_SAMPLE = 10**7
# One passage in this many is left out of learning, to measure the gain on.
_HELD_OUT_EVERY = 10


def train_tokenizer(
    files: Files,
    vocab_size: Annotated[int, typer.Option(min=1, metavar="N", help="Maximum size, including special tokens.")],
    out: OutFolder,
    kind: Annotated[Kind, typer.Option(help="bpe and unigram use SentencePiece. letters is a-z and space.")] = "bpe",
    lowercase: Annotated[
        bool, typer.Option("--lowercase", help="Lowercase the text (wordpiece, words and characters only).")
    ] = False,
    min_count: Annotated[int, typer.Option(min=1, metavar="N", help="Treat rarer words or characters as unknown.")] = 1,
    special: Annotated[
        list[str] | None, typer.Option(metavar="TOKEN", help="An additional special token. Can be repeated.")
    ] = None,
    sample: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Characters to train on. Default: 1,000 per token.")
    ] = None,
    format: FileFormat = None,
    split: TextSplit = None,
    text_field: TextField = None,
    encoding: Encoding = None,
    skip_bad: SkipBad = False,
    max_characters: MaxCharacters = None,
    as_json: AsJson = False,
) -> None:
    """Train a tokenizer on a sample of a corpus, with the special tokens of every objective.

    Example: blankverse tokenizer train 'crawl/*.jsonl.zst' --vocab-size 32000 --out tok
    """
    options = {"format": format, "split": split, "text_field": text_field, "encoding": encoding}
    settings = validate_flags(
        FilesConfig, files=files, skip_bad=skip_bad or None, max_characters=max_characters, **options
    )
    out = out.expanduser()
    check_unused(out, "--out")
    new = NewTokenizer(vocab_size=vocab_size, kind=kind, min_count=min_count, lowercase=lowercase)
    if unused := new.unused() or ("sample" if sample and not new.has_subwords else None):
        refuse_flags(f"--kind is {kind}", **{unused: True})
    if short := [text for text in special or () if len(text) < 2 or len(text.split()) != 1]:
        raise UserError(f"--special {short[0]!r} is not a valid token. Use two or more characters and no spaces.")
    from blankverse.data_pipeline.discovery import locate_text
    from blankverse.data_pipeline.tokenizers.trainer import (
        check_vocab_size,
        make_tokenizer,
        measure_compression,
        sample_passages,
    )

    special_tokens = [*(special or ()), *all_special_tokens()]
    if new.has_subwords:
        check_vocab_size(vocab_size, special_tokens, cast(Subwords, kind))
    with show_logs(as_json), staged_folder(out.resolve(), "--out") as draft:
        corpus = locate_text(settings)
        passages = sample_passages([corpus], vocab_size, sample if new.has_subwords else _STATISTICS_SAMPLE)
        characters = sum(map(len, passages))
        print(f"Training {kind} on {characters:,} characters" if new.has_subwords else f"Counting {kind}", flush=True)
        tokenizer = make_tokenizer([corpus], new, special_tokens, ("--vocab-size ", "--min-count "), passages)
        tokenizer.write(draft)
        bytes_per_token = measure_compression(tokenizer, passages).bytes_per_token
        print(
            f"{out} has {len(tokenizer):,} tokens, {len(tokenizer.special)} of them special; {bytes_per_token:.2f} "
            f"bytes per token on the sample. Next: blankverse prepare FILES... --tokenizer {out} --out DIR"
        )
    if as_json:
        result = {"out": out, "kind": kind, "sample_characters": characters, "vocab_size": len(tokenizer)}
        print_json(result | {"special_tokens": tokenizer.special, "bytes_per_token": bytes_per_token})


def extend_tokenizer(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A run, a model or tokenizer folder, or a Hub name.")],
    files: Files,
    add: Annotated[int, typer.Option(min=1, metavar="N", help="The number of tokens to add.")],
    out: OutFolder,
    sample: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Characters to learn from. Default: 1,000 per token, or 10 million."),
    ] = None,
    format: FileFormat = None,
    split: TextSplit = None,
    text_field: TextField = None,
    encoding: Encoding = None,
    skip_bad: SkipBad = False,
    max_characters: MaxCharacters = None,
    as_json: AsJson = False,
) -> None:
    """Add tokens that are learned from a corpus to a model's tokenizer. Every old token keeps its id.

    Example: blankverse tokenizer extend FacebookAI/xlm-roberta-base 'books/*.txt' --add 8000 --out tok
    """
    options = {"format": format, "split": split, "text_field": text_field, "encoding": encoding}
    settings = validate_flags(
        FilesConfig, files=files, skip_bad=skip_bad or None, max_characters=max_characters, **options
    )
    out = out.expanduser()
    check_unused(out, "--out")
    from blankverse.data_pipeline.discovery import locate_text
    from blankverse.data_pipeline.tokenizers import extension
    from blankverse.data_pipeline.tokenizers.loader import read_tokenizer
    from blankverse.data_pipeline.tokenizers.trainer import measure_compression, sample_passages

    with show_logs(as_json), staged_folder(out.resolve(), "--out") as draft:
        corpus, old = locate_text(settings), read_tokenizer(model, "MODEL")
        passages = sample_passages([corpus], add, sample or max(1000 * add, _EXTENSION_SAMPLE))
        held_out = passages[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY]
        del passages[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY]
        print(f"Learning tokens from {sum(map(len, passages)):,} characters", flush=True)
        new = extension.extend_tokenizer(old, passages, add)
        if not (added := len(new) - len(old)):
            raise UserError(f"the text repeats nothing that {model} lacks a token for. Use more text, or keep it.")
        new.write(draft)
        before, after = (measure_compression(tokenizer, held_out or passages) for tokenizer in (old, new))
        shortfall = "" if added == add else f" of the {add:,} asked for, as the text repeats no more"
        print(
            f"{out} has {len(new):,} tokens, {added:,} of them new{shortfall}.\n"
            f"On {'held-out text' if held_out else 'that text'}: {before} before, and {after} after.\n"
            f"Next: blankverse train CONFIG model.init_from={model} data.tokenizer={out}"
        )
    if as_json:
        result = {"out": out, "vocab_size": len(new), "added": added}
        print_json(result | {f"{key}_before": value for key, value in before._asdict().items()} | after._asdict())


def prepare(
    files: Files,
    tokenizer: Annotated[str, typer.Option(metavar="T", help="A tokenizer file, folder or Hub name.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The store's folder: local, gs:// or s3://.")],
    shard: Annotated[
        str, typer.Option(metavar="I/N", help="Process one of N shards, numbered from 0 or from 1.")
    ] = "0/1",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a different store in DIR, or rebuild its corrupt parts.")
    ] = False,
    max_tokens: Annotated[
        float | None, typer.Option(min=1, max=1e18, metavar="N", help="Stop at the document that reaches N tokens.")
    ] = None,
    format: FileFormat = None,
    split: TextSplit = None,
    sentences: Annotated[
        Sentences | None,
        typer.Option(help="lines: one sentence per line, with blank lines between documents. Default: find."),
    ] = None,
    text_field: TextField = None,
    encoding: Encoding = None,
    skip_bad: SkipBad = False,
    max_characters: MaxCharacters = None,
    fim_rate: Annotated[
        float | None, typer.Option(min=0, max=1, metavar="R", help="Fraction of documents to rearrange for FIM.")
    ] = None,
    spm_share: Annotated[
        float | None, typer.Option(min=0, max=1, metavar="S", help="Fraction of those in SPM order. Default: 0.5.")
    ] = None,
    spm_layout: Annotated[SpmLayout | None, typer.Option(help="See objective.spm_layout. Default: joined.")] = None,
    fim_tokens: Annotated[
        FimFamily | None, typer.Option(help="The FIM tokens to add if the tokenizer has none. Default: starcoder.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Tokenize a corpus into a token store, for use as data.files. Run it again to resume.

    Example: blankverse prepare 'crawl/*.jsonl.zst' --tokenizer tok --out stores/web
    """
    options = {"format": format, "split": split, "sentences": sentences, "text_field": text_field, "encoding": encoding}
    settings = validate_flags(
        FilesConfig, files=files, skip_bad=skip_bad or None, max_characters=max_characters, **options
    )
    fim = _parse_fim(sentences, fim_rate=fim_rate, spm_share=spm_share, spm_layout=spm_layout, fim_tokens=fim_tokens)
    number, machines = _parse_shard(shard)
    if max_tokens is not None and (machines > 1 or not max_tokens.is_integer()):
        raise UserError("--max-tokens takes a whole number and counts in order, so it cannot be used with --shard.")
    if not out or (not is_url(out) and Path(out).expanduser().is_file()):
        raise UserError(f"--out {out} is not a folder. Give a folder's path.")
    from blankverse.data_pipeline.discovery import locate_text
    from blankverse.data_pipeline.preparation import Preparation, Shard
    from blankverse.data_pipeline.tokenizers.loader import read_tokenizer
    from blankverse.storage.folders import Folder

    with show_logs(as_json):
        pinned = {name: datasets.pin(name) for name in files if datasets.is_dataset(name)}
        for name in pinned.values():
            print(f"Reading {name}")
        settings = settings.model_copy(update={"files": tuple(pinned.get(name, name) for name in files)})
        folder, corpus = Folder(out), locate_text(settings)
        preparation = Preparation(corpus, read_tokenizer(tokenizer, "--tokenizer"), fim, int(max_tokens or 0) or None)
        outcome = preparation.run(folder, Shard(number, machines), overwrite=overwrite)
        contents, is_complete = outcome.contents, outcome.manifest is not None
        bytes_per_token = contents.text_bytes / max(contents.tokens, 1)
        counts = f"{contents.documents:,} document(s), {contents.sentences:,} sentence(s), "
        counts += f"{contents.tokens:,} tokens, {bytes_per_token:.2f} bytes per token"
        if is_complete:
            print(f"{out} has {counts}. Next: blankverse train CONFIG data.files={out}")
        else:
            print(f"Shard {shard} is done. So far: {counts}. The last shard to finish completes the store.")
    if as_json:
        result = {"out": out, "complete": is_complete, **contents.to_json(), "bytes_per_token": bytes_per_token}
        result |= {"dropped": +contents.dropped + Counter(corpus.left_out.values()), "left_out": corpus.left_out}
        if pinned:
            result["datasets"] = list(pinned.values())
        print_json(result if is_complete else result | {"fingerprint": None})


def _parse_fim(sentences: str | None, **flags: object) -> FimSettings | None:
    given = {name: value for name, value in flags.items() if value is not None}
    if "fim_rate" not in given:
        refuse_flags("there is no --fim-rate", **dict.fromkeys(given, True))
    if given and sentences == "lines":
        raise UserError(
            "--fim-rate splits documents at any character, so it conflicts with --sentences lines. Remove one."
        )
    return validate_flags(FimSettings, **given) if given else None


def _parse_shard(text: str) -> tuple[int, int]:
    """Parse `I/N`. Shard N is shard 0, so N shards cover the corpus whether they count from 0 or from 1."""
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if match is None or not int(match[1]) <= int(match[2]) > 0:
        raise UserError(f"--shard {text} is not valid. Give I/N with I at most N, such as 3/8.")
    return int(match[1]) % int(match[2]), int(match[2])
