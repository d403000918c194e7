"""The commands that evaluate models: `eval`, `choose`, `embed`, `probe`, `compare` and `report`."""

import functools
import logging
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from blankverse import api
from blankverse.cli.arguments import AsJson, Data, Model, OutFolder, Overrides, Step, split_overrides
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
        typer.Option(min=1, metavar="N", help="The sliding window's stride, for a causal LM. Default: half a row."),
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help="Use only the first N tokens.")] = None,
    draws: Annotated[
        int | None, typer.Option(metavar="N", help="Noise samples for a diffusion model's bound. Default: 8.")
    ] = None,
    pseudo: Annotated[bool, typer.Option("--pseudo", help="Compute a masked LM's pseudo-perplexity.")] = False,
    predictions: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a fine-tuned model's predictions. Labels are optional.")
    ] = None,
    interpolate: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Interpolate token probabilities with this model, such as a trigram model."),
    ] = None,
    weight: Annotated[float | None, typer.Option(metavar="W", help="That model's weight. Default: 0.5.")] = None,
    analogies: Annotated[bool, typer.Option("--analogies", help="Evaluate word vectors on analogies.")] = False,
    as_json: AsJson = False,
) -> None:
    """Compute a model's loss and perplexity on text. For a fine-tuned model, compute its scores on labeled files.

    Example: blankverse eval openai-community/gpt2 --data books/*.txt
    """
    files, overrides = split_overrides(rest, data)
    with show_logs(as_json):
        metrics = api.evaluate(
            model,
            files,
            overrides,
            step=step,
            stride=stride,
            max_tokens=max_tokens,
            draws=draws,
            pseudo=pseudo,
            predictions=predictions,
            interpolate=interpolate,
            weight=weight,
            analogies=analogies,
        )
        print_metrics(metrics)
        if "standard_error" in metrics:
            print("This loss is an upper bound on the negative log-likelihood, estimated with that standard error.")
    if as_json:
        print_json(metrics)


def choose(
    model: Model,
    data: Data,
    rest: Overrides = None,
    template: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The prompt, with {field} placeholders. Default: a common field.")
    ] = None,
    choice: Annotated[
        list[str] | None,
        typer.Option(metavar="[LABEL=]TEXT", help="One answer per label, in order. Default: each record's `choices`."),
    ] = None,
    shots: Annotated[int, typer.Option(min=0, metavar="N", help="Few-shot examples before each question.")] = 0,
    shots_from: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="The source of few-shot examples. Default: the other questions."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The random seed for choosing few-shot examples.")] = 0,
    predictions: Annotated[str | None, typer.Option(metavar="FILE", help="Write each answer and its scores.")] = None,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Answer multiple-choice questions by likelihood. This is zero-shot, or few-shot with --shots.

    Example: blankverse choose runs/gpt --data dev.tsv --template '{sentence} It was' --choice bad --choice good
    """
    from blankverse.checkpoint.loader import with_model
    from blankverse.checkpoint.pretrained import PretrainedModel
    from blankverse.evaluation import choices
    from blankverse.finetuning.predictions import PREDICTIONS_SIGNATURE

    more_files, overrides = split_overrides(rest)
    if not shots:
        refuse_flags("there are no --shots", shots_from=shots_from)
    if more_files and shots_from:
        raise UserError(
            f"{more_files[0]} could belong to --data or to --shots-from. Quote each glob, or repeat the flag."
        )
    files, prompt = [*data, *more_files], choices.PromptSpec(template, choice or ())
    if predictions is not None:
        check_writable(to_path(predictions), "--predictions", PREDICTIONS_SIGNATURE, [*files, *(shots_from or ())])

    def answer(source: PretrainedModel) -> dict[str, float]:
        result = choices.choose(source, files, overrides, prompt, shots=shots, shots_from=shots_from or (), seed=seed)
        if predictions is not None:
            result.write_predictions(to_path(predictions))
        return result.metrics

    with show_logs(as_json):
        print_metrics(metrics := with_model(model, step, answer))
    if as_json:
        print_json(metrics)


def embed(
    model: Model,
    data: Data,
    out: OutFolder,
    rest: Overrides = None,
    layers: Annotated[
        str, typer.Option(metavar="WHICH", help="Layers to concatenate (0,6,-1, last, last4 or all), or mix:PROBE.")
    ] = "last",
    pooling: Annotated[
        Literal["mean", "first", "last", "none"], typer.Option(help="How to pool tokens. none keeps a vector for each.")
    ] = "mean",
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Write a frozen model's embeddings of texts. Each line of a plain text file is one text.

    Example: blankverse embed runs/bert --data sentences.txt --layers last4 --out vectors
    """
    from blankverse.checkpoint.loader import with_model
    from blankverse.evaluation import embedding

    files, overrides = split_overrides(rest, data)
    options = out.expanduser(), layers, None if pooling == "none" else pooling
    with show_logs(as_json):
        result = with_model(model, step, lambda source: embedding.embed(source, files, overrides, *options))
        count, width = result["shape"]
        print(f"Wrote {count:,} vectors of width {width:,} for {result['texts']:,} texts to {out / 'vectors.npy'}")
    if as_json:
        print_json(result)


def probe(
    model: Model,
    task: Annotated[Literal["classify", "regress", "tag"], typer.Option(help="The task to probe for.")],
    train: Annotated[list[str], typer.Option(metavar="FILE", help="Labeled training examples.")],
    dev: Annotated[list[str], typer.Option(metavar="FILE", help="Validation examples.")],
    out: OutFolder,
    overrides: Overrides = None,
    pooling: Annotated[Literal["mean", "first", "last"], typer.Option(help="How to pool a text's tokens.")] = "mean",
    l2: Annotated[float, typer.Option(min=0, max=1e6, metavar="X", help="The L2 penalty on the weights.")] = 1e-3,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Fit linear probes to a frozen model. They read each layer, the last four layers, and a learned mix of all.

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
            help=f"Recipes, YAML files or one study (a file, or {', '.join(list_studies())}), then shared overrides.",
        ),
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="The study's folder. Run the same command to resume.")],
    flops: Annotated[
        list[float] | None,
        typer.Option(metavar="F", help="The compute budget of each run. Repeat to fit a scaling law."),
    ] = None,
    seeds: Annotated[int | None, typer.Option(min=1, metavar="N", help="Seeds per config. Default: 3.")] = None,
    task: Annotated[
        list[str] | None,
        typer.Option(metavar="TASK=DIR", help="Fine-tune each run on DIR/train.* and DIR/dev.*, as in classify=sst2."),
    ] = None,
    on: Annotated[Scheduler | None, typer.Option(help="Submit the pretraining runs to this scheduler.")] = None,
    hosts: Annotated[int | None, typer.Option(min=1, metavar="N", help="Hosts per run, with --on.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the runs without starting them.")] = False,
    as_json: AsJson = False,
) -> None:
    """Compare configs at equal FLOPs. They train on the same documents, and are evaluated on the same tasks.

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
        planned = [(trial.arm, trial.budget, trial.parameters, trial.config.train.steps) for trial in trials]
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
        print_json(results.to_json() if results else [trial.config.model_dump(mode="json") for trial in trials])


def _submit_trial(on: Scheduler, hosts: int | None, trial: "StudyTrial", *, wait: bool) -> None:
    """Submit a trial's pretraining unless its job is active. With `wait`, return only when the job has ended."""
    from blankverse.launch import client
    from blankverse.launch.job import ACTIVE_STATES

    if on == "local" and not wait:
        return  # Local jobs share this machine, so each starts only when its turn comes.
    job, submission = client.describe_job(trial.objective, on, hosts)
    folder = job.folder
    if not folder.record.exists() or client.get_status(folder).state.name not in ACTIVE_STATES:
        logger.info("Submitted %s as %s", folder.run, client.submit(job, submission, on).id)
    if not wait:
        return
    state = client.follow(folder, None, lambda text: None).state
    if state.name != "preempted" and not trial.is_trained():
        raise RunError(f"the job of {folder.run} has {state.name} {state.detail}. See `blankverse logs {folder.run}`.")


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders, or output folders of `compare`.")],
    out: Annotated[str, typer.Option(metavar="FILE.html", help="The page to write.")],
    samples: Annotated[bool, typer.Option(help="Include rows of the runs' training text.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write a self-contained HTML report. It has curves, throughput, differing settings, sample rows and comparisons.

    Example: blankverse report runs/bert runs/electra --out report.html
    """
    from blankverse.evaluation.report import write_report

    with show_logs(as_json):
        write_report(runs, to_path(out), samples=samples)
        print(f"Wrote {out}")
    if as_json:
        print_json({"out": out})
