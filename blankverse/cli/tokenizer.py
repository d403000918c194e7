"""`blankverse tokenizer train`."""

from pathlib import Path
from typing import Annotated, cast

import typer

from blankverse.cli import arguments
from blankverse.cli.reporting import logged, print_json
from blankverse.configs.data import Kind, NewTokenizer, Subwords
from blankverse.errors import UserError, refuse_flags
from blankverse.objectives.registry import all_special_tokens
from blankverse.storage.files import check_unused, staged_folder

_SAMPLE_FOR_THE_REPORT = 10**6


def train(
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
    from blankverse.data_pipeline.locating import locate_text
    from blankverse.data_pipeline.tokenizers.making import make_tokenizer
    from blankverse.data_pipeline.tokenizers.sampling import sample_passages
    from blankverse.data_pipeline.tokenizers.training import check_room

    wanted = [*(special or ()), *all_special_tokens()]
    if new.has_subwords:
        check_room(vocab_size, wanted, cast(Subwords, kind))
    with logged(as_json), staged_folder(out.resolve(), "--out") as draft:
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
