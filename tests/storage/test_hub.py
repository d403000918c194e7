"""A cached model, read by the real client while the hub is unreachable."""

import huggingface_hub
import pytest

import blankverse
from blankverse import RunError, UserError
from tests.huggingface.support import publish

COMMIT = "c0ffee" * 6 + "c0de"


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    model = tmp_path / "models--team--model"
    publish(model / "snapshots" / COMMIT, "gpt2")
    (model / "refs").mkdir()
    (model / "refs/main").write_text(COMMIT)
    return model / "snapshots" / COMMIT


def test_a_cached_model_whose_files_were_never_listed_is_used_only_as_a_folder(snapshot):
    with pytest.raises(UserError, match=f"partial.*{snapshot}"):
        blankverse.load("team/model")
    assert blankverse.load(snapshot).config.model.preset == "gpt2"


@pytest.mark.parametrize("name", ["tokenizer_config.json", "blankverse.json", "additional_chat_templates/rag.jinja"])
def test_a_listed_file_that_is_not_cached_is_not_taken_to_be_absent(name, snapshot, monkeypatch):
    listing = [*(path.name for path in snapshot.iterdir()), "onnx/model.onnx"]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: listing)
    assert blankverse.load("team/model").config.model.preset == "gpt2"
    listing.append(name)
    with pytest.raises(RunError, match=f"{name}.*team/model.*cached"):
        blankverse.load("team/model")
