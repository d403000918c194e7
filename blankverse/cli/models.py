"""The commands that use a trained model: `export` and `generate`."""

import contextlib
import dataclasses
import itertools
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

from blankverse import api
from blankverse.cli.arguments import AsJson, Model, OutFolder, Step
from blankverse.cli.output import print_json, show_logs
from blankverse.display import escape_control_characters
from blankverse.errors import UserError
from blankverse.inference.request import GenerationProgress, Precision, Sampler

if TYPE_CHECKING:
    from blankverse.checkpoint.export import ExportResult

_NUMBERS = re.compile(r"-?\d+(, *-?\d+)*,?")


def export(
    model: Model,
    out: OutFolder,
    step: Step = None,
    average: Annotated[
        list[str] | None,
        typer.Option(
            metavar="N|STEPS|MODEL",
            help="Average the last N checkpoints, or steps such as 100,200, or with another model. Can be repeated.",
        ),
    ] = None,
    ema: Annotated[bool, typer.Option("--ema", help="Export the moving average that train.ema_decay keeps.")] = False,
    verify: Annotated[
        bool | None,
        typer.Option(
            "--verify/--no-verify",
            help="Compare token ids and logits with transformers. Default: if it is installed and the model fits.",
        ),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an unmodified export in DIR.")] = False,
    dtype: Annotated[str, typer.Option(metavar="TYPE", help="The weights' dtype: float32 or bfloat16.")] = "float32",
    shard_size: Annotated[str, typer.Option(metavar="SIZE", help="The maximum size of a weight file.")] = "2GB",
    part: Annotated[
        str | None, typer.Option(metavar="NAME", help="Export another model of the run, such as ELECTRA's generator.")
    ] = None,
    push: Annotated[str | None, typer.Option(metavar="REPO", help="Also upload to this Hub repository.")] = None,
    public: Annotated[bool, typer.Option("--public", help="If --push creates the repository, make it public.")] = False,
    as_causal: Annotated[
        bool, typer.Option("--as-causal", help="Export a prefix LM, although transformers will run it as causal.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Export a model and its tokenizer as a Hugging Face folder.

    Example: blankverse export runs/bert --out bert-hf
    """
    with show_logs(as_json):
        result = api.export(
            model,
            out,
            step=step,
            average=_parse_average(average) if average else None,
            ema=ema,
            verify=verify,
            overwrite=overwrite,
            dtype=dtype,
            shard_size=shard_size,
            part=part,
            push=push,
            public=public,
            as_causal=as_causal,
        )
        files = f"{len(result.weight_files)} file(s) of {dtype}"
        print(f"Wrote {_describe_weights(result, model)} to {result.out} as {result.architecture}, in {files}.")
        if result.extra_heads_file:
            print(f"Its extra heads are in {result.extra_heads_file}, which only blankverse reads.")
        if result.dropped:
            groups = itertools.groupby(sorted(name.split(".") for name in result.dropped), lambda path: path[:2])
            modules = [_common_module(list(paths)) for _, paths in groups]
            print(f"Omitted, since that class does not use them: {', '.join(modules)}.")
        for finding in result.verified:
            print(f"Verified: {finding}.")
        for omission in result.not_verified:
            print(f"Not verified: {omission}.")
        if result.pushed_to is not None:
            print(f"Pushed to {result.pushed_to}")
    if as_json:
        print_json(dataclasses.asdict(result))


def _parse_average(values: list[str]) -> int | Sequence[int | str]:
    """Read a lone number as a count, other numbers as steps, and anything else, commas included, as a model."""
    steps = [int(step) for value in values if _NUMBERS.fullmatch(value) for step in value.split(",") if step]
    models = [value for value in values if not _NUMBERS.fullmatch(value)]
    if len(steps) != 1:
        return [*steps, *models]
    if models:
        raise UserError(
            f"--average {steps[0]} counts the run's last checkpoints, and cannot be combined with other models. "
            "List the steps, as in --average 100,200, or select one with --step."
        )
    return steps if "," in values[0] else steps[0]


def _describe_weights(result: "ExportResult", model: str) -> str:
    what = model if result.step is None else f"step {result.step}"
    if not result.averaged:
        return f"the EMA at {what}" if result.ema else what
    groups = []
    for name, members in itertools.groupby(result.averaged, lambda member: member.model):
        steps = [str(member.step) for member in members if member.step is not None]
        groups.append(f"{name} ({'step' if len(steps) == 1 else 'steps'} {', '.join(steps)})" if steps else name)
    return f"the average of {'the EMAs of ' if result.ema else ''}{' and '.join(groups)}"


def _common_module(paths: list[list[str]]) -> str:
    """Return the dotted name of the innermost module that contains all the given parameters."""
    shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return ".".join(parts[0] for parts in shared)


def generate(
    model: Model,
    prompt: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="The prompt, with any masks or sentinels. Repeat for a batch."),
    ] = None,
    suffix: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Fill in between the prompt and this text.")
    ] = None,
    max_new_tokens: Annotated[int | None, typer.Option(metavar="N", help="The token limit. Default: 64.")] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="0 is greedy. Default: 0, or 1 with top-k, top-p or diffusion.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="Sample from the K most likely tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="P", help="Sample from the most likely tokens with total probability P.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The random seed for sampling.")] = 0,
    stop: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Stop before TEXT. Can be repeated.")] = None,
    speculative: Annotated[bool, typer.Option("--speculative", help="Draft tokens with an mtp model's heads.")] = False,
    sampler: Annotated[Sampler | None, typer.Option(help="Diffusion: how to choose the tokens to unmask.")] = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", help="Diffusion: the number of denoising steps. Default: one per token.")
    ] = None,
    block_length: Annotated[
        int | None, typer.Option(metavar="N", help="Diffusion: generate blocks of N tokens, left to right.")
    ] = None,
    dtype: Annotated[Precision, typer.Option(help="The compute dtype. auto is bfloat16 on an accelerator.")] = "auto",
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Continue a prompt, infill text, or fill in masks.

    Example: blankverse generate openai-community/gpt2 --prompt 'Call me' --temperature 0.8
    """
    prompts = prompt or [""]
    with show_logs(as_json), contextlib.closing(_LiveOutput(prompts)) as display:
        results = api.generate(
            model,
            prompts,
            suffix=suffix[0] if suffix and len(suffix) == 1 else suffix,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            stop=stop or (),
            speculative=speculative,
            sampler=sampler,
            steps=steps,
            block_length=block_length,
            dtype=dtype,
            step=step,
            on_progress=None if as_json else display.show,
        )
    if as_json:
        values = [
            dataclasses.asdict(result) | {"tokens_per_pass": result.tokens_per_pass, "acceptance": result.acceptance}
            for result in results
        ]
        print_json(values[0] if len(values) == 1 else values)
        return
    for number, result in enumerate(results, 1):
        if len(results) > 1:
            print(f"--- {number}")
        print(_escape_for_terminal(result.text[display.printed :]), flush=True)
        if speculative:
            kept = f"{result.accepted:,} of {result.drafted:,} drafted tokens accepted ({result.acceptance or 0:.0%})"
            print(f"{kept}; {result.tokens_per_pass:.2f} tokens per pass", file=sys.stderr)


def _escape_for_terminal(text: str) -> str:
    return escape_control_characters(text, but="\n\t\r") if sys.stdout.isatty() else text


class _LiveOutput:
    """Streams a single text that only grows. Batches and drafts are redrawn in place, if there is a terminal."""

    def __init__(self, prompts: Sequence[str]) -> None:
        self.printed = 0
        self._texts = [""] * len(prompts)
        self._live = Live(console=Console(stderr=True), transient=True, refresh_per_second=20, redirect_stdout=False)

    def show(self, progress: GenerationProgress) -> None:
        if len(self._texts) == 1 and not progress.is_draft:
            print(_escape_for_terminal(progress.text[self.printed :]), end="", flush=True)
            self.printed = max(self.printed, len(progress.text))
        elif self._live.console.is_terminal:
            self._texts[progress.row] = escape_control_characters(progress.text.replace("\r", ""), but="\n\t")
            self._live.start()
            self._live.update(Text("\n\n".join(self._texts)), refresh=len(self._texts) == 1)

    def close(self) -> None:
        self._live.stop()
