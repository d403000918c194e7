import os

import pytest

from blankverse.launch import cloud


@pytest.fixture(autouse=True)
def no_cloud_credentials(monkeypatch, tmp_path):
    """A dry run would read the made-up buckets with the developer's own credentials."""
    monkeypatch.setitem(cloud._CREDENTIALS, "gs://", ((), tmp_path / "absent"))


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    """Create fake commands that record their arguments and `$NOTE` and then run a script. Return a reader of calls."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def make(**scripts):
        for name, script in scripts.items():
            note = f'printf "%s\\0" {name} "$@" "$NOTE" END >>{folder}/notes'
            (folder / name).write_text(f"#!/bin/bash\n{note}\n{script}\n")
            (folder / name).chmod(0o755)
        return lambda: [call.split("\0")[:-1] for call in (folder / "notes").read_text().split("END\0")[:-1]]

    return make
