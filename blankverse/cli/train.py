"""`blankverse train`."""

import dataclasses

import typer

from blankverse import api
from blankverse.cli.arguments import AsJson, ConfigName, Overrides
from blankverse.cli.reporting import exit_status, logged, print_json, print_stop
from blankverse.configs.effects import refuse_unread
from blankverse.configs.loader import override_keys


def train(config: ConfigName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Train a model. The same command resumes it.

    Example: blankverse train bert-tiny 'data.files=books/*.txt' run.dir=runs/bert
    """
    with logged(as_json):
        loaded = api.load_config(config, overrides or ())
        refuse_unread(loaded, override_keys(overrides or ()), "train", "training")
        result = api.train(loaded)
        if result.stopped_by is None:
            print(f"Finished at step {result.step}. Next: blankverse export {result.run_dir} --out DIR")
        else:
            print_stop(result.stopped_by, result.step)
    if as_json:
        print_json(dataclasses.asdict(result) | {"stopped_by": result.stopped_by and result.stopped_by.name})
    if result.stopped_by is not None:
        raise typer.Exit(exit_status(result.stopped_by))
