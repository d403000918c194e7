"""The commands that turn text into tokens: `tokenizer train` and `prepare`."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated, cast

import typer

from blankverse.cli import arguments
from blankverse.cli.output import print_json, show_logs
from blankverse.configs.data import Kind, NewTokenizer, Subwords
from blankverse.configs.validation import validate_flags
from blankverse.data_pipeline.fim import FimFamily, FimSettings, SpmLayout
from blankverse.errors import UserError, refuse_flags
from blankverse.objectives.registry import all_special_tokens
from blankverse.storage.files import check_unused, staged_folder

_SAMPLE_FOR_THE_REPORT = 10**6


def train_tokenizer(
    files: arguments.Files,
    vocab_size: Annotated[int, typer.Option(min=1, metavar="N", help="The most tokens, special ones included.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    kind: Annotated[Kind, typer.Option(help="The first two are SentencePiece's. letters is a to z and space.")] = "bpe",
    lowercase: Annotated[bool, typer.Option("--lowercase", help="For wordpiece, words and characters.")] = False,
    min_count: Annotated[int, typer.Option(min=1, metavar="N", help="Rarer words or characters are unknown.")] = 1,
    special: Annotated[
        list[str] | None, typer.Option(metavar="TOKEN", help="Another special token. Give it once for each.")
    ] = None,
    sample: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Characters to train on. Default: 1,000 for each token.")
    ] = None,
    format: arguments.FileFormat = None,
    split: arguments.TextSplit = None,
    text_field: arguments.TextField = None,
    encoding: arguments.Encoding = None,
    skip_bad: arguments.SkipBad = False,
    max_characters: arguments.MaxCharacters = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Train a tokenizer on a sample of a corpus, with the special tokens of every objective.

    Example: blankverse tokenizer train 'crawl/*.jsonl.zst' --vocab-size 32000 --out tok
    """
    reading = {"format": format, "split": split, "text_field": text_field, "encoding": encoding}
    settings = arguments.files_config(files=files, skip_bad=skip_bad or None, max_characters=max_characters, **reading)
    out = out.expanduser()
    check_unused(out, "--out")
    new = NewTokenizer(vocab_size=vocab_size, kind=kind, min_count=min_count, lowercase=lowercase)
    if unused := new.unused() or ("sample" if sample and not new.has_subwords else None):
        refuse_flags(f"--kind is {kind}", **{unused: True})
    if short := [text for text in special or () if len(text) < 2 or len(text.split()) != 1]:
        raise UserError(f"--special {short[0]!r} is not a token. Give two or more characters and no space.")
    from blankverse.data_pipeline.discovery import locate_text
    from blankverse.data_pipeline.tokenizers.trainer import check_vocab_size, make_tokenizer, sample_passages

    wanted = [*(special or ()), *all_special_tokens()]
    if new.has_subwords:
        check_vocab_size(vocab_size, wanted, cast(Subwords, kind))
    with show_logs(as_json), staged_folder(out.resolve(), "--out") as draft:
        corpus = locate_text(settings)
        passages = sample_passages([corpus], vocab_size, sample if new.has_subwords else _SAMPLE_FOR_THE_REPORT)
        characters = sum(map(len, passages))
        print(f"Training {kind} on {characters:,} characters" if new.has_subwords else f"Counting {kind}", flush=True)
        tokenizer = make_tokenizer([corpus], new, wanted, ("--vocab-size ", "--min-count "), passages)
        tokenizer.write(draft)
        tokens = sum(map(len, tokenizer.encode_all(passages)))
        bytes_per_token = sum(len(passage.encode()) for passage in passages) / max(tokens, 1)
        print(
            f"{out} has {len(tokenizer):,} tokens, {len(tokenizer.special)} of them special; {bytes_per_token:.2f} "
            f"bytes a token on the sample. Next: blankverse prepare FILES... --tokenizer {out} --out DIR"
        )
    if as_json:
        described = {
            "vocab_size": len(tokenizer),
            "special_tokens": tokenizer.special,
            "bytes_per_token": bytes_per_token,
        }
        print_json({"out": out, "kind": kind, "sample_characters": characters} | described)


def prepare(
    files: arguments.Files,
    tokenizer: Annotated[str, typer.Option(metavar="T", help="A tokenizer's file, folder or hub name.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The store: a folder, gs://... or s3://...")],
    shard: Annotated[
        str, typer.Option(metavar="I/N", help="Do the Ith of N machines' shares. Count from 0 or from 1.")
    ] = "0/1",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a store of other inputs in DIR, or rebuild its damaged parts.")
    ] = False,
    format: arguments.FileFormat = None,
    split: arguments.TextSplit = None,
    sentences: arguments.SentenceLayout = None,
    text_field: arguments.TextField = None,
    encoding: arguments.Encoding = None,
    skip_bad: arguments.SkipBad = False,
    max_characters: arguments.MaxCharacters = None,
    fim_rate: Annotated[
        float | None, typer.Option(min=0, max=1, metavar="R", help="Rearrange this share of the documents for FIM.")
    ] = None,
    spm_share: Annotated[
        float | None, typer.Option(min=0, max=1, metavar="S", help="Of those, the share in SPM order. Default: 0.5.")
    ] = None,
    spm_layout: Annotated[SpmLayout | None, typer.Option(help="As objective.spm_layout. Default: joined.")] = None,
    fim_tokens: Annotated[
        FimFamily | None, typer.Option(help="Whose sentinels are added if the tokenizer has none. Default: starcoder.")
    ] = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Tokenize a corpus into a store that data.files can name. The same command goes on after a kill.

    Example: blankverse prepare 'crawl/*.jsonl.zst' --tokenizer tok --out stores/web
    """
    reading = {"format": format, "split": split, "sentences": sentences, "text_field": text_field, "encoding": encoding}
    settings = arguments.files_config(files=files, skip_bad=skip_bad or None, max_characters=max_characters, **reading)
    fim = _fim(sentences, fim_rate=fim_rate, spm_share=spm_share, spm_layout=spm_layout, fim_tokens=fim_tokens)
    number, machines = _shard(shard)
    if not out or ("://" not in out and Path(out).expanduser().is_file()):
        raise UserError(f"--out {out} is not a folder. Name one.")
    from blankverse.data_pipeline.discovery import locate_text
    from blankverse.data_pipeline.preparation import Preparation, Shard
    from blankverse.data_pipeline.tokenizers.loader import read_tokenizer
    from blankverse.storage.folders import Folder

    with show_logs(as_json):
        folder, corpus = Folder(out), locate_text(settings)
        preparation = Preparation(corpus, read_tokenizer(tokenizer, "--tokenizer"), fim)
        outcome = preparation.run(folder, Shard(number, machines), overwrite=overwrite)
        contents, is_whole = outcome.contents, outcome.manifest is not None
        bytes_per_token = contents.text_bytes / max(contents.tokens, 1)
        counts = f"{contents.documents:,} document(s), {contents.sentences:,} sentence(s), "
        counts += f"{contents.tokens:,} tokens, {bytes_per_token:.2f} bytes a token"
        if is_whole:
            print(f"{out} has {counts}. Next: blankverse train CONFIG data.files={out}")
        else:
            print(f"Shard {shard} is done. So far: {counts}. The last shard to finish completes the store.")
    if as_json:
        result = {"out": out, "complete": is_whole, **contents.to_json(), "bytes_per_token": bytes_per_token}
        result |= {"dropped": +contents.dropped + Counter(corpus.left_out.values()), "left_out": corpus.left_out}
        print_json(result if is_whole else result | {"fingerprint": None})


def _fim(sentences: str | None, **flags: object) -> FimSettings | None:
    given = {name: value for name, value in flags.items() if value is not None}
    if "fim_rate" not in given:
        refuse_flags("there is no --fim-rate", **dict.fromkeys(given, True))
    if given and sentences == "lines":
        raise UserError("--fim-rate cuts documents at any character, so it cannot keep --sentences lines. Drop one.")
    return validate_flags(FimSettings, **given) if given else None


def _shard(text: str) -> tuple[int, int]:
    """N stands for 0, so that N shards cover the corpus whichever way they are counted."""
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if match is None or not int(match[1]) <= int(match[2]) > 0:
        raise UserError(f"--shard {text} is not a share. Give I/N with I at most N, such as 3/8.")
    return int(match[1]) % int(match[2]), int(match[2])
