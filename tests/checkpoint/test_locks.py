"""The lease on a run in a bucket, here on a local file, for which tensorstore has the same conditional writes."""

import subprocess
import sys
import time

import pytest

from blankverse.checkpoint import locks
from blankverse.storage.folders import Folder


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_RENEWAL_SECONDS", 0.05)
    return tmp_path / ".lock"


def test_an_abandoned_lease_is_taken_renewed_and_released(path):
    path.write_text("the dead")
    with locks._hold_lease(path, "the first"):
        deadline = time.monotonic() + 30
        while path.read_text() == "the first" and time.monotonic() < deadline:
            time.sleep(0.01)
        assert path.read_text().startswith("the first\n")
    assert not path.exists()


@pytest.mark.parametrize("is_abandoned", [False, True])
def test_a_contender_that_writes_second_does_not_get_the_lease(is_abandoned, path, monkeypatch):
    write = Folder.write_if_unchanged

    def write_after_a_rival(folder, name, content, previous):
        assert write(folder, name, b"the rival", previous)
        return write(folder, name, content, previous)

    if is_abandoned:
        path.write_text("the dead")
    monkeypatch.setattr(Folder, "write_if_unchanged", write_after_a_rival)
    with pytest.raises(locks.LockHeldError, match="the rival"), locks._hold_lease(path, "the first"):
        pass
    assert path.read_text() == "the rival"


def test_a_trainer_whose_lease_is_taken_leaves_and_writes_no_more(tmp_path):
    script = """if True:
        import pathlib, sys, time
        from blankverse.checkpoint import locks
        locks._RENEWAL_SECONDS, path = 0.05, pathlib.Path(sys.argv[1])
        with locks._hold_lease(path, "the first"):
            for _ in range(3000):
                path.write_text("the second")
                time.sleep(0.01)
    """
    ended = subprocess.run([sys.executable, "-c", script, tmp_path / ".lock"], capture_output=True, text=True)
    assert ended.returncode == 2 and str(tmp_path) in ended.stderr and "(the second)" in ended.stderr
