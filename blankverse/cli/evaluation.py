"""The commands that evaluate models: `eval`, `choose`, `embed`, `probe`, `compare` and `report`."""

import functools
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from blankverse import api
from blankverse.cli.arguments import AsJson, Data, Model, Overrides, Step, split_overrides
from blankverse.cli.output import exit_status, print_json, print_metrics, print_stop, show_logs
from blankverse.configs.launch import Scheduler
from blankverse.display import Table, format_number
from blankverse.errors import RunError, UserError, refuse_flags
from blankverse.evaluation.studies.config import list_studies, read_study
from blankverse.storage.files import check_writable, to_path

if TYPE_CHECKING:
    from blankverse.evaluation.studies.trials import StudyTrial

logger = logging.getLogger(__name__)


def evaluate(
    model: Model,
    data: Data,
    rest: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Settings such as data.seq_len, data.text_field or mesh.fsdp."),
    ] = None,
    step: Step = None,
    stride: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Tokens between a causal model's windows. Default: half a row."),
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help="Read only the first N tokens.")] = None,
    draws: Annotated[
        int | None, typer.Option(metavar="N", help="Draws of noise for a diffusion model's bound. Default: 8.")
    ] = None,
    pseudo: Annotated[bool, typer.Option("--pseudo", help="A masked LM's pseudo-perplexity.")] = False,
    predictions: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a fine-tuned model's answers. The data needs no labels.")
    ] = None,
    interpolate: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Mix each token's chance with this model's, such as a trigram's."),
    ] = None,
    weight: Annotated[float | None, typer.Option(metavar="W", help="That model's share. Default: 0.5.")] = None,
    analogies: Annotated[bool, typer.Option("--analogies", help="The files are analogies, for word vectors.")] = False,
    as_json: AsJson = False,
) -> None:
    """Measure a model's loss and perplexity on text, or a fine-tuned model's scores on labelled files.

    Example: blankverse eval openai-community/gpt2 --data books/*.txt
    """
    more, overrides = split_overrides(rest)
    files = [*data, *more]
    with show_logs(as_json):
        limits: dict[str, Any] = {"step": step, "stride": stride, "max_tokens": max_tokens, "draws": draws}
        baselines: dict[str, Any] = {"interpolate": interpolate, "weight": weight, "analogies": analogies}
        figures = api.evaluate(model, files, overrides, pseudo=pseudo, predictions=predictions, **limits, **baselines)
        print_metrics(figures)
        if "standard_error" in figures:
            print("This loss is an upper bound on the negative log-likelihood, estimated with that standard error.")
    if as_json:
        print_json(figures)


def choose(
    model: Model,
    data: Data,
    rest: Overrides = None,
    template: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The prompt, with fields in braces. Default: a usual field.")
    ] = None,
    choice: Annotated[
        list[str] | None,
        typer.Option(metavar="[LABEL=]TEXT", help="One for each label, in order. Default: each record's `choices`."),
    ] = None,
    shots: Annotated[int, typer.Option(min=0, metavar="N", help="Solved examples before each question.")] = 0,
    shots_from: Annotated[list[str] | None, typer.Option(metavar="FILE", help="Default: the other questions.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="For the draw of those examples.")] = 0,
    predictions: Annotated[str | None, typer.Option(metavar="FILE", help="Write each answer and its scores.")] = None,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Answer multiple-choice questions by likelihood, with no training.

    Example: blankverse choose runs/gpt --data dev.tsv --template '{sentence} It was' --choice bad --choice good
    """
    from blankverse.checkpoint.loader import with_model
    from blankverse.checkpoint.pretrained import PretrainedModel
    from blankverse.evaluation import choices
    from blankverse.finetuning.predictions import PREDICTIONS_SIGNATURE

    more, overrides = split_overrides(rest)
    if not shots:
        refuse_flags("there are no --shots", shots_from=shots_from)
    if more and shots_from:
        raise UserError(f"{more[0]} could belong to --data or to --shots-from. Quote each glob, or repeat the flag.")
    files, wording = [*data, *more], choices.PromptSpec(template, choice or ())
    if predictions is not None:
        check_writable(to_path(predictions), "--predictions", PREDICTIONS_SIGNATURE, [*files, *(shots_from or ())])

    def answered(source: PretrainedModel) -> dict[str, float]:
        judged = choices.choose(source, files, overrides, wording, shots=shots, shots_from=shots_from or (), seed=seed)
        if predictions is not None:
            judged.write_predictions(to_path(predictions))
        return judged.metrics

    with show_logs(as_json):
        print_metrics(figures := with_model(model, step, answered))
    if as_json:
        print_json(figures)


Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")]


def embed(
    model: Model,
    data: Data,
    out: Out,
    rest: Overrides = None,
    layers: Annotated[
        str, typer.Option(metavar="WHICH", help="Numbers as in 0,6,-1; last, last4 or all, joined; or mix:PROBE.")
    ] = "last",
    pooling: Annotated[
        Literal["mean", "first", "last", "none"], typer.Option(help="Over a text's tokens. none: a vector for each.")
    ] = "mean",
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Write a frozen model's vectors for texts. In plain text, each line is one.

    Example: blankverse embed runs/bert --data sentences.txt --layers last4 --out vectors
    """
    from blankverse.checkpoint.loader import with_model
    from blankverse.evaluation import embedding

    more, overrides = split_overrides(rest)
    options = out.expanduser(), layers, None if pooling == "none" else pooling
    with show_logs(as_json):
        made = with_model(model, step, lambda source: embedding.embed(source, [*data, *more], overrides, *options))
        print(
            "Wrote {:,} vectors of {:,} for {:,} texts to {}".format(*made["shape"], made["texts"], out / "vectors.npy")
        )
    if as_json:
        print_json(made)


def probe(
    model: Model,
    task: Annotated[Literal["classify", "regress", "tag"], typer.Option(help="What to read from the layers.")],
    train: Annotated[list[str], typer.Option(metavar="FILE", help="Labelled examples to fit.")],
    dev: Annotated[list[str], typer.Option(metavar="FILE", help="Examples to score on.")],
    out: Out,
    overrides: Overrides = None,
    pooling: Annotated[Literal["mean", "first", "last"], typer.Option(help="Over a text's tokens.")] = "mean",
    l2: Annotated[float, typer.Option(min=0, max=1e6, metavar="X", help="The penalty on the probe's weights.")] = 1e-3,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Fit a linear probe to each layer of a frozen model, to the last four, and to a learned mix of all.

    Example: blankverse probe google-bert/bert-base-cased --task tag --train train.conll --dev dev.conll --out probe
    """
    from blankverse.checkpoint.loader import with_model
    from blankverse.evaluation import probes

    options = overrides or (), out.expanduser(), pooling, l2
    with show_logs(as_json):
        result = with_model(model, step, lambda source: probes.probe(source, task, train, dev, *options))
        print(f"See {out / 'probe.svg'}. `blankverse embed --layers mix:{out}` uses the mix.")
    if as_json:
        print_json(result)


def compare(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="CONFIG... [KEY=VALUE]...",
            help=f"Recipes or YAML files, or one study: a file, or {', '.join(list_studies())}. Then settings for all.",
        ),
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="For the runs and the results. The same command goes on.")],
    flops: Annotated[
        list[float] | None, typer.Option(metavar="F", help="Each run's compute. Give several for a scaling law.")
    ] = None,
    seeds: Annotated[int | None, typer.Option(min=1, metavar="N", help="Runs of each config. Default: 3.")] = None,
    task: Annotated[
        list[str] | None,
        typer.Option(metavar="TASK=DIR", help="Fine-tune each run on a folder's train.* and dev.*, as classify=sst2."),
    ] = None,
    on: Annotated[Scheduler | None, typer.Option(help="Pretrain through this scheduler.")] = None,
    hosts: Annotated[int | None, typer.Option(min=1, metavar="N", help="With --on: for each run.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the runs, and start none.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train configs on the same documents to the same FLOPs, and judge them by the same tasks.

    Example: blankverse compare bert-tiny electra-tiny --flops 1e13 --task classify=sst2 --out study
    """
    sources, overrides = split_overrides(words)
    if not sources:
        raise UserError("there is nothing to compare. Name configs or a study.")
    if on is None:
        refuse_flags("there is no --on", hosts=hosts)
    study, folder = read_study(sources, flops=flops or (), seeds=seeds, tasks=task or ()), to_path(out)
    from blankverse.evaluation.report import write_report
    from blankverse.evaluation.studies import run
    from blankverse.evaluation.studies.evaluate import StoppedError
    from blankverse.evaluation.studies.tables import make_tables
    from blankverse.evaluation.studies.trials import REPORT

    with show_logs(as_json):
        trials = run.plan_study(study, overrides, folder)
        planned = [(one.arm, one.budget, one.parameters, one.config.train.steps) for one in trials]
        rows = [
            [arm, f"{budget:g}", format_number(size), f"{steps:,}"]
            for arm, budget, size, steps in dict.fromkeys(planned)
        ]
        print(Table(f"{study.seeds} seed(s) of:", ["Arm", "FLOPs", "Parameters", "Steps"], rows).as_text(), end="\n\n")
        submit = None if on is None else functools.partial(_submit_trial, on, hosts)
        try:
            results = None if dry_run else run.run_study(study, trials, folder, submit)
        except StoppedError as stop:
            print_stop(stop.by)
            raise typer.Exit(exit_status(stop.by)) from None
        if results is not None:
            write_report([out], folder / REPORT)
            print("", *(table.as_text() for table in make_tables(results)), f"See {folder / REPORT}", sep="\n\n")
    if as_json:
        print_json(results.to_json() if results else [one.config.model_dump(mode="json") for one in trials])


def _submit_trial(on: Scheduler, hosts: int | None, trial: "StudyTrial", *, wait: bool) -> None:
    """Submit a trial's pretraining unless its job is active. With `wait`, return only when the job has ended."""
    from blankverse.launch import submitting
    from blankverse.launch.job import ACTIVE

    if on == "local" and not wait:
        return  # Local jobs share this machine, so each starts only when its turn comes.
    job, submission = submitting.describe_job(trial.objective, on, hosts)
    folder = job.folder
    if not folder.record.exists() or submitting.status(folder).state.name not in ACTIVE:
        logger.info("Submitted %s as %s", folder.run, submitting.submit(job, submission, on).id)
    if not wait:
        return
    state = submitting.follow(folder, None, lambda text: None).state
    if state.name != "preempted" and not trial.is_trained():
        raise RunError(f"the job of {folder.run} has {state.name} {state.detail}. See `blankverse logs {folder.run}`.")


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders, or folders of `compare`.")],
    out: Annotated[str, typer.Option(metavar="FILE.html", help="The page to write.")],
    samples: Annotated[bool, typer.Option(help="Include rows of the runs' training text.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write one self-contained page: curves, throughput, settings that differ, sample rows and comparisons.

    Example: blankverse report runs/bert runs/electra --out report.html
    """
    from blankverse.evaluation import report as reporting

    with show_logs(as_json):
        reporting.write_report(runs, to_path(out), samples=samples)
        print(f"Wrote {out}")
    if as_json:
        print_json({"out": out})
