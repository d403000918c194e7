"""The command line: one thin module for each command."""

import io
import sys

import typer

import blankverse
from blankverse.cli import baselines, data, evaluation, jobs, models, training
from blankverse.cli.output import report_errors

app = typer.Typer(
    help="Pretrain language models with any objective, resume exactly, and export to Hugging Face.\n\n"
    "Example: blankverse train bert-tiny 'data.files=books/*.txt' run.dir=runs/bert",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(report_errors(training.recipes))
app.command()(report_errors(training.train))
app.command()(report_errors(training.preview))
tokenizer_app = typer.Typer(
    help="Make a tokenizer.\n\nExample: blankverse tokenizer train books --vocab-size 8000 --out tok",
    no_args_is_help=True,
    rich_markup_mode=None,
)
tokenizer_app.command("train")(report_errors(data.train_tokenizer))
app.add_typer(tokenizer_app, name="tokenizer")
app.command()(report_errors(data.prepare))
app.command()(report_errors(jobs.doctor))
app.command()(report_errors(jobs.plan))
app.command()(report_errors(jobs.submit))
app.command()(report_errors(jobs.status))
app.command()(report_errors(jobs.logs))
app.command()(report_errors(jobs.cancel))
app.command()(report_errors(models.export))
app.command("eval")(report_errors(evaluation.evaluate))
app.command()(report_errors(models.generate))
app.command()(report_errors(training.finetune))
app.command()(report_errors(evaluation.embed))
app.command()(report_errors(evaluation.probe))
app.command()(report_errors(evaluation.choose))
app.command()(report_errors(evaluation.compare))
app.command()(report_errors(evaluation.report))
app.command()(report_errors(baselines.ladder))
app.command()(report_errors(baselines.guess))
app.command()(report_errors(baselines.cloze))
app.command()(report_errors(baselines.neighbours))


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
