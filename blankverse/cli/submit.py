"""`blankverse submit`."""

import hashlib
import itertools
import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from blankverse.cli.arguments import AsJson, ConfigName, Hardware, Overrides, objective_of
from blankverse.cli.jobs import described, show_status
from blankverse.cli.reporting import logged, print_json
from blankverse.configs.effects import refuse_unread
from blankverse.configs.launch import Scheduler
from blankverse.configs.loader import override_keys

if TYPE_CHECKING:
    from blankverse.launch.job import Submission


def submit(
    config: ConfigName,
    on: Annotated[Scheduler, typer.Option(help="The scheduler.")],
    overrides: Overrides = None,
    target: Hardware = None,
    hosts: Annotated[int | None, typer.Option(min=1, metavar="N", help="Default: launch.target's, or 1.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Show the log, and end with the job's status.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print what would be sent, and send nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train through a scheduler, which restarts the run after a fault. The same command resumes it.

    Example: blankverse submit llama3-8b --target h100-64 'launch.sbatch=[--time=24:00:00]' --on slurm
    """
    objective = objective_of(config, [*(overrides or ()), *[f"launch.target={target}"] * bool(target)])
    refuse_unread(objective.config, override_keys(overrides or ()), f"submit --on {on}", "training", on)
    from blankverse.launch import submitting

    job, submission = submitting.describe_job(objective, on, hosts)
    if dry_run:
        with logged(as_json=True):
            submitting.check_data(job.config)
        return _show(submission, as_json)
    with logged(as_json):
        while True:
            earlier = submitting.earlier_log(job.folder) if wait else ""
            record = submitting.submit(job, submission, on)
            print(f"Submitted {record.id} on {record.hosts} host(s). Next: blankverse status {job.config.run.dir}")
            if not wait:
                status = submitting.status(job.folder)
                break
            status = submitting.follow(job.folder, None, lambda text: print(text, end="", flush=True), shown=earlier)
            show_status(status)
            # A queued resource that has lost its spot slice does not ask for another by itself.
            if status.state.name != "preempted":
                break
    if as_json:
        print_json(described(status))
    raise typer.Exit((status.exit_status or 0) if wait else 0)


def _show(submission: "Submission", as_json: bool) -> None:
    """Text in full, and code by its size and hash."""
    texts = {str(path): content for path, content in submission.files.items() if isinstance(content, str)}
    code = {str(path): content for path, content in submission.files.items() if isinstance(content, bytes)}
    if as_json:
        hashes = {path: hashlib.sha256(content).hexdigest() for path, content in code.items()}
        return print_json({"files": texts, "code": hashes, "commands": submission.commands})
    for path, text in texts.items():
        print(f"# Writes {path}\n{text}")
    for name, group in itertools.groupby(
        code, lambda path: path if path.endswith(".whl") else path.rpartition("/code-")[0]
    ):
        contents = [code[path] for path in group]
        print(f"# Writes {len(contents)} file(s) of code, {sum(map(len, contents)):,} bytes, to {name}")
    print("\n# Runs", *map(shlex.join, submission.commands), sep="\n")
    return None
