"""The commands for clusters: `doctor`, `submit`, `logs` and `cancel`."""

import hashlib
import itertools
import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from blankverse import api
from blankverse.cli.arguments import AsJson, ConfigName, Hardware, Overrides, load_objective
from blankverse.cli.monitoring import format_status
from blankverse.cli.output import print_json, show_logs
from blankverse.configs.effects import refuse_unread
from blankverse.configs.launch import Scheduler
from blankverse.configs.loader import override_keys, with_overrides
from blankverse.configs.schema import Config

if TYPE_CHECKING:
    from blankverse.launch.doctor.checks import Check
    from blankverse.launch.job import Submission

OptionalConfig = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONFIG] [KEY=VALUE]...", help="A config whose cluster, run.dir and data are checked."),
]
JobRun = Annotated[str, typer.Argument(metavar="RUN", help="The folder of a submitted run.")]


def doctor(arguments: OptionalConfig = None, as_json: AsJson = False) -> None:
    """Check that this machine or a job's hosts can train. This covers drivers, kernels, reproducibility and storage.

    Example: blankverse doctor run.dir=gs://my-bucket/run data.files=gs://my-bucket/store
    """
    arguments = arguments or []
    has_config = bool(arguments) and "=" not in arguments[0]
    with show_logs(as_json):
        config = api.load_config(arguments[0], arguments[1:]) if has_config else with_overrides(Config(), arguments)
        has_run_dir = has_config or any(argument.startswith("run.dir=") for argument in arguments)
        from blankverse.launch.doctor.suite import run_checks

        checks = run_checks(config, config.run.dir if has_run_dir else None, _print_check)
        failures = sum(not check.passed for check in checks)
        print(f"\n{failures} of {len(checks)} checks failed." if failures else "\nNo check failed.")
    if as_json:
        print_json({"passed": not failures, "checks": [{"passed": each.passed, **each._asdict()} for each in checks]})
    raise typer.Exit(1 if failures else 0)


def _print_check(check: "Check") -> None:
    print(f"{check.status if check.passed else 'FAILED':8} {check.name}: {check.detail}", flush=True)
    if check.remedy is not None:
        print(f"{'':8} {check.remedy}", flush=True)


def submit(
    config: ConfigName,
    on: Annotated[Scheduler, typer.Option(help="The scheduler to submit to.")],
    overrides: Overrides = None,
    target: Hardware = None,
    hosts: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The number of hosts. Default: the target's, or 1.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Follow the log, and exit with the job's status.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the job without submitting it.")] = False,
    as_json: AsJson = False,
) -> None:
    """Submit a training job to a scheduler. It restarts after a failure, and the same command resumes it.

    Example: blankverse submit llama3-8b --target h100-64 'launch.sbatch=[--time=24:00:00]' --on slurm
    """
    overrides = overrides or []
    objective = load_objective(config, [*overrides, f"launch.target={target}"] if target else overrides)
    refuse_unread(objective.config, override_keys(overrides), f"submit --on {on}", "training", on)
    from blankverse.launch import client
    from blankverse.launch.status import get_run_status

    job, submission = client.describe_job(objective, on, hosts)
    if dry_run:
        with show_logs(as_json=True):
            client.check_dry_run(job.config)
        return _print_submission(submission, as_json)
    with show_logs(as_json):
        while True:
            earlier = client.read_earlier_log(job.folder) if wait else ""
            record = client.submit(job, submission, on)
            print(f"Submitted {record.id} on {record.hosts} host(s). Next: blankverse status {job.config.run.dir}")
            ended = client.follow(job.folder, None, _print_log, shown=earlier) if wait else None
            print(format_status(status := get_run_status(job.config.run.dir)))
            # A queued resource that has lost its spot slice does not request another, so submit it again.
            if ended is None or ended.state.name != "preempted":
                break
    if as_json:
        print_json(status._asdict())
    raise typer.Exit((ended and ended.exit_status) or 0)


def _print_submission(submission: "Submission", as_json: bool) -> None:
    """Print a submission's commands and text files in full, and its code by size or hash."""
    texts = {str(path): content for path, content in submission.files.items() if isinstance(content, str)}
    code = {str(path): content for path, content in submission.files.items() if isinstance(content, bytes)}
    if as_json:
        hashes = {path: hashlib.sha256(content).hexdigest() for path, content in code.items()}
        print_json({"files": texts, "code": hashes, "commands": submission.commands})
        return
    for path, text in texts.items():
        print(f"# Writes {path}\n{text}")
    by_place = itertools.groupby(code, lambda path: path if path.endswith(".whl") else path.rpartition("/code-")[0])
    for name, group in by_place:
        contents = [code[path] for path in group]
        print(f"# Writes {len(contents)} file(s) of code, {sum(map(len, contents)):,} bytes, to {name}")
    print("\n# Runs", *map(shlex.join, submission.commands), sep="\n")


def logs(
    run: JobRun,
    host: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="The host whose log to print. Default: the primary host.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Keep printing until the job ends.")] = False,
) -> None:
    """Print the log of one of a job's hosts.

    Example: blankverse logs runs/llama3-8b --follow
    """
    from blankverse.launch import client, job

    if follow:
        client.follow(job.JobFolder(run), host, _print_log, is_owner=False)
    else:
        print(client.read_logs(job.JobFolder(run), host), end="")


def cancel(run: JobRun, as_json: AsJson = False) -> None:
    """Cancel a job and wait for it to stop. Submit it again to resume.

    Example: blankverse cancel runs/llama3-8b
    """
    from blankverse.launch import client, job
    from blankverse.launch.status import get_run_status

    client.cancel(job.JobFolder(run))
    status = get_run_status(run)
    if as_json:
        print_json(status._asdict())
    else:
        print(format_status(status))


def _print_log(text: str) -> None:
    print(text, end="", flush=True)
