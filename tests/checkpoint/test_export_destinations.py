"""An export replaces only what an earlier one wrote, on disk and on the hub, and leaves nothing when it fails."""

import errno
import hashlib
import shutil
import types
from unittest import mock

import huggingface_hub
import pytest
import transformers

import blankverse
from blankverse import RunError, UserError
from blankverse.checkpoint import export as export_module
from tests.checkpoint.test_export import export_unverified as export
from tests.huggingface.support import publish
from tests.support import snapshot


def test_an_export_is_replaced_only_when_asked(run, tmp_path):
    out = export(run, tmp_path / "out", step=4).out
    before = snapshot(tmp_path)
    for model, overwrite, message in ((run, False, "--overwrite"), (out, True, "--out.*being exported")):
        with pytest.raises(UserError, match=message):
            export(model, out, overwrite=overwrite)
    assert snapshot(tmp_path) == before
    export(run, out, overwrite=True)
    after = snapshot(tmp_path)
    changed = {path.name for path in before | after if before.get(path) != after.get(path)}
    assert changed == {"model.safetensors", "README.md", "blankverse_manifest.json"}


def resave(out):
    transformers.AutoModelForCausalLM.from_pretrained(out).half().save_pretrained(out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda out: (out / ".git").mkdir(), r"lose.*\.git"),
        (lambda out: (out / "README.md").write_text("My notes"), "README.md.*changed"),
        (resave, "changed"),
        (lambda out: shutil.rmtree(out) or publish(out, "gpt2"), "exists.*blankverse_manifest.json"),
        (lambda out: (out / "blankverse_manifest.json").write_text("{}"), "blankverse_manifest.json.*checksums"),
    ],
    ids=["a new file", "an edited card", "other weights", "another tool's model", "a corrupt manifest"],
)
def test_nothing_that_someone_else_wrote_is_replaced(change, message, run, tmp_path):
    change(export(run, tmp_path / "out").out)
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=message):
        export(run, tmp_path / "out", overwrite=True)
    assert snapshot(tmp_path) == before


def test_a_file_that_appears_during_the_export_is_kept(run, tmp_path, monkeypatch):
    out = export(run, tmp_path / "out").out
    monkeypatch.setattr(export_module, "write_tokenizer", lambda *_, **__: (out / "notes.txt").write_text("mine"))
    with pytest.raises(UserError, match=r"lose.*notes\.txt"):
        export(run, out, overwrite=True)
    assert (out / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_export_leaves_the_earlier_one_and_nothing_else(error, run, tmp_path, monkeypatch):
    export(run, tmp_path / "out", step=4)
    before = snapshot(tmp_path)
    monkeypatch.setattr(export_module, "write_tokenizer", mock.Mock(side_effect=error))
    for out in ("out", "new/folder"):
        with pytest.raises(type(error)):
            export(run, tmp_path / out, overwrite=True)
    assert snapshot(tmp_path) == before


def test_any_legal_path_serves_for_the_model_and_the_output(tmp_path):
    source, out = tmp_path / r"in [a-z]\* ?/{m}", tmp_path / r"out [1]\* ?/é"
    publish(source, "llama", max_shard_size="50KB")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/rag.jinja").write_text("RAG")
    export(source, out)
    assert blankverse.export(source, out, overwrite=True, shard_size="50kB").logit_difference < 1e-4
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == {"rag": "RAG"}
    assert blankverse.load(out).params.keys() == blankverse.load(source).params.keys()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository in a folder, behind a client that accepts only the calls that the real one does."""
    folder, client = tmp_path / "hub", mock.create_autospec(huggingface_hub.HfApi, instance=True)

    def commit():
        return hashlib.sha1(str(snapshot(folder)).encode()).hexdigest()

    def describe_file(path):
        lfs = types.SimpleNamespace(sha256=hashlib.sha256(path.read_bytes()).hexdigest())
        return types.SimpleNamespace(rfilename=path.name, lfs=lfs if path.suffix == ".safetensors" else None)

    def model_info(name, **_):
        assert name == "team/model"
        if not folder.exists():
            raise huggingface_hub.errors.RepositoryNotFoundError("404", response=mock.MagicMock())
        return types.SimpleNamespace(sha=commit(), siblings=list(map(describe_file, folder.iterdir())))

    def upload_folder(*, repo_id, folder_path, delete_patterns, parent_commit, **_):
        assert (repo_id, parent_commit) == ("team/model", commit() if folder.exists() else None)
        for pattern in delete_patterns:
            for path in folder.glob(pattern):
                path.unlink()
        shutil.copytree(folder_path, folder, dirs_exist_ok=True)

    client.whoami.return_value = {"name": "team"}
    client.create_repo.return_value = huggingface_hub.RepoUrl("https://hub.invalid/team/model", "https://hub.invalid")
    client.model_info.side_effect, client.upload_folder.side_effect = model_info, upload_folder
    client.hf_hub_download.side_effect = lambda name, file, **_: folder / file
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: client)
    return types.SimpleNamespace(folder=folder, client=client)


def contents(folder):
    return {path.name: content for path, content in snapshot(folder).items()}


def test_a_push_is_private_and_replaces_the_last_one_but_no_other_file(run, tmp_path, hub):
    result = export(run, tmp_path / "first", push="model", shard_size="10kB", step=4)
    hub.client.create_repo.assert_called_once_with("model", private=True, exist_ok=True)
    assert result.pushed_to == "https://hub.invalid/team/model"
    (hub.folder / "LICENSE").write_text("mine")
    export(run, tmp_path / "second", push="team/model")
    assert contents(hub.folder) == contents(tmp_path / "second") | {"LICENSE": b"mine"}


@pytest.mark.parametrize("name", ["README.md", "model.safetensors", "pytorch_model.bin", "chat_template.jinja"])
def test_a_push_replaces_nothing_that_someone_else_wrote(name, run, tmp_path, hub):
    export(run, tmp_path / "first", push="team/model")
    (hub.folder / name).write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=f"--push .*{name} .*team/model"):
        export(run, tmp_path / "second", push="team/model")
    assert snapshot(tmp_path) == before


def test_a_failed_push_can_be_repeated_and_a_failed_export_pushes_nothing(run, tmp_path, hub):
    for options, message in (({"push": "a/b/c"}, "--push a/b/c"), ({"push": "a/b", "step": 5}, "step 5")):
        with pytest.raises(UserError, match=message):
            export(run, tmp_path / "out", **options)
    assert not hub.client.mock_calls
    with (
        mock.patch.object(hub.client, "upload_folder", side_effect=OSError("401 Unauthorized")),
        pytest.raises(RunError, match=r"401 Unauthorized.*--overwrite"),
    ):
        export(run, tmp_path / "out", push="team/model", public=True)
    hub.client.create_repo.assert_called_once_with("team/model", private=False, exist_ok=True)
    export(run, tmp_path / "out", push="team/model", overwrite=True)
    assert contents(hub.folder) == contents(tmp_path / "out")
