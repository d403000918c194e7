"""The command line: one thin module for each command."""

import io
import sys

import typer

import blankverse
from blankverse.cli import baselines, data, evaluation, jobs, models, training
from blankverse.cli.reporting import reported

app = typer.Typer(
    help="Pretrain language models with any objective, resume exactly, and export to Hugging Face.\n\n"
    "Example: blankverse train bert-tiny 'data.files=books/*.txt' run.dir=runs/bert",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(reported(training.recipes))
app.command()(reported(training.train))
app.command()(reported(training.preview))
tokenizer_app = typer.Typer(
    help="Make a tokenizer.\n\nExample: blankverse tokenizer train books --vocab-size 8000 --out tok",
    no_args_is_help=True,
    rich_markup_mode=None,
)
tokenizer_app.command("train")(reported(data.train_tokenizer))
app.add_typer(tokenizer_app, name="tokenizer")
app.command()(reported(data.prepare))
app.command()(reported(jobs.doctor))
app.command()(reported(jobs.plan))
app.command()(reported(jobs.submit))
app.command()(reported(jobs.status))
app.command()(reported(jobs.logs))
app.command()(reported(jobs.cancel))
app.command()(reported(models.export))
app.command("eval")(reported(evaluation.evaluate))
app.command()(reported(models.generate))
app.command()(reported(training.finetune))
app.command()(reported(evaluation.embed))
app.command()(reported(evaluation.probe))
app.command()(reported(evaluation.choose))
app.command()(reported(evaluation.compare))
app.command()(reported(evaluation.report))
app.command()(reported(baselines.ladder))
app.command()(reported(baselines.guess))
app.command()(reported(baselines.cloze))
app.command()(reported(baselines.neighbours))


def _show_version(asked: bool) -> None:
    if asked:
        print(blankverse.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", help="Show the version.", callback=_show_version, is_eager=True),
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A locale may lack the corpus's characters.
    app(prog_name="blankverse")
