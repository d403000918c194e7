"""The command line. Commands import what needs JAX only when they run, so `--help` and config errors are fast."""

import io
import sys

import typer

import blankverse
from blankverse.cli import baselines, data, evaluation, jobs, models, monitoring, plan, preview, training
from blankverse.cli.output import report_errors

app = typer.Typer(
    help="Pretrain language models with any objective, resume exactly, and export to Hugging Face.\n\n"
    "Example: blankverse train bert-tiny 'data.files=books/*.txt' run.dir=runs/bert",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
tokenizer_app = typer.Typer(
    help="Train or extend a tokenizer.\n\nExample: blankverse tokenizer train books --vocab-size 8000 --out tok",
    no_args_is_help=True,
    rich_markup_mode=None,
)
tokenizer_app.command("train")(report_errors(data.train_tokenizer))
tokenizer_app.command("extend")(report_errors(data.extend_tokenizer))
app.add_typer(tokenizer_app, name="tokenizer")

# In the order of `--help`.
for command in (
    *(training.recipes, training.train, preview.preview, data.prepare),
    *(jobs.doctor, plan.plan, jobs.submit, monitoring.status, jobs.logs, jobs.cancel, monitoring.rollback),
    *(models.export, evaluation.evaluate, models.generate, training.finetune),
    *(evaluation.embed, evaluation.probe, evaluation.choose, evaluation.compare, evaluation.report),
    *(baselines.ladder, baselines.guess, baselines.cloze, baselines.neighbours),
):
    app.command("eval" if command is evaluation.evaluate else None)(report_errors(command))


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(blankverse.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", help="Show the version.", callback=_show_version, is_eager=True),
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may not encode the corpus's characters.
    app(prog_name="blankverse")
