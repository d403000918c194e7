"""The commands that watch and repair a run: `status` and `rollback`."""

import datetime
import time
from typing import TYPE_CHECKING, Annotated

import typer

from blankverse.cli.arguments import AsJson
from blankverse.cli.output import print_json, show_logs
from blankverse.display import escape_control_characters
from blankverse.errors import RunError, UserError

if TYPE_CHECKING:
    from blankverse.launch.status import RunStatus

Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder, on a disk or in a bucket.")]

_WATCH_SECONDS = {"disk": 2.0, "remote": 30.0}


def status(
    run: Run,
    watch: Annotated[bool, typer.Option("--watch", help="Show every change until the run ends.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a run's state, progress, speed and last checkpoint.

    Example: blankverse status runs/llama3-8b --watch
    """
    from blankverse.launch.job import ACTIVE_STATES
    from blankverse.launch.status import get_run_status
    from blankverse.storage.files import is_remote

    with show_logs(as_json):
        now, shown = get_run_status(run), None
        while True:
            if (watch or not as_json) and (text := format_status(now)) != shown:
                print(text if shown is None else f"\n{text}", flush=True)
                shown = text
            if not (watch and now.state in ACTIVE_STATES):
                break
            time.sleep(_WATCH_SECONDS["remote" if is_remote(run) or now.backend not in (None, "local") else "disk"])
            try:
                now = get_run_status(run)
            except RunError as error:  # An outage of the bucket or the scheduler.
                print(f"warning: {error}", flush=True)
    if as_json:
        print_json(now._asdict())


def format_status(status: "RunStatus") -> str:
    state = status.state if status.backend is None else f"{status.state} on {status.backend}, {status.hosts} host(s)"
    lines = [escape_control_characters(f"{state}: {status.detail}") if status.detail else state]
    if status.step is not None:
        parts = [f"step {status.step:,}" + (f" of {status.steps:,}" if status.steps else "")]
        if (status.phases or 1) > 1:
            parts.append(f"phase {status.phase} of {status.phases}")
        if status.loss is not None or status.step_seconds is not None:
            parts.append("loss not finite" if status.loss is None else f"loss {status.loss:.4f}")
        if status.validation_loss is not None:
            parts.append(f"validation loss {status.validation_loss:.4f}")
        lines.append(", ".join(parts))
    if status.step_seconds is not None:
        parts = [f"{status.step_seconds:.3g} s per step"]
        if status.tokens_per_second is not None:
            parts.append(f"{status.tokens_per_second:,.0f} tokens/s")
        if status.goodput is not None:
            parts.append(f"goodput {status.goodput:.0%}")
        if status.seconds_left:
            parts.append(f"{datetime.timedelta(seconds=round(status.seconds_left))} of training left")
        lines.append(", ".join(parts))
    if spike := status.worst_spike:
        lines.append(f"worst spike: loss {spike['loss']:.4f} at step {spike['step']:,}, up from {spike['usual']:.4f}")
    checkpoint = "no checkpoint" if status.checkpoint is None else f"last checkpoint: step {status.checkpoint:,}"
    return "\n".join([*lines, f"{checkpoint}; skipped steps: {status.skipped_steps:,}"])


def rollback(
    run: Run,
    step: Annotated[int, typer.Option(min=0, metavar="N", help="The checkpoint to go back to.")],
    skip_batches: Annotated[
        int, typer.Option(min=0, max=10**9, metavar="K", help="The number of batches after it to pass over.")
    ] = 0,
    as_json: AsJson = False,
) -> None:
    """Take a stopped run back to a checkpoint. Later checkpoints and metrics are set aside, not deleted.

    Example: blankverse rollback runs/llama3-8b --step 41000 --skip-batches 300
    """
    from blankverse.checkpoint.run_folder import RunFolder
    from blankverse.launch import client
    from blankverse.launch.job import JobFolder
    from blankverse.trainer.rollback import roll_back

    # A job holds no lock while it is queued or restarting.
    if state := client.find_active_state(JobFolder(run)):
        raise UserError(f"{run} has a job that is {state.name}. End it first, with `blankverse cancel`.")
    with show_logs(as_json):
        result = roll_back(RunFolder(run), step, skip_batches)
        if result.set_aside is not None:
            print(f"Moved {len(result.checkpoints)} later checkpoint(s) and the later metrics to {result.set_aside}")
        for after in result.undone_skips:
            print(f"The batches that an earlier rollback passed over after step {after:,} will be read again")
        skip = f", and will pass over the next {skip_batches:,} batch(es)" if skip_batches else ""
        print(f"The run is back at step {step:,}{skip}. Resume it with the command that started it.")
    if as_json:
        print_json(result._asdict())
