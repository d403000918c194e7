"""The checksums that identify an unchanged export, so that nothing else is ever overwritten."""

from collections.abc import Mapping
from pathlib import Path

from blankverse.errors import UserError
from blankverse.huggingface import extras
from blankverse.huggingface.tensor_files import WEIGHT_FILES
from blankverse.storage import hub
from blankverse.storage.files import check_version, json_bytes, read_json

MANIFEST = "blankverse_manifest.json"
FORMAT_VERSION = 1

# The files that a push writes, and those that transformers would read in their place.
_MODEL_FILES = (
    *WEIGHT_FILES,
    *(MANIFEST, extras.OBJECTIVE_FILE, extras.HEADS_FILE, "README.md", "config.json", "generation_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*", "pytorch_model*.bin*"),
)


def write_manifest(folder: Path) -> None:
    checksums = {path.name: hub.file_sha256(path) for path in sorted(folder.iterdir())}
    (folder / MANIFEST).write_bytes(json_bytes({"format_version": FORMAT_VERSION, "sha256": checksums}))


def check_folder(folder: Path) -> None:
    """Refuse a folder that holds anything but the unchanged files of an export."""
    if not (folder / MANIFEST).is_file():
        raise UserError(
            f"{folder} already exists and is not an exported model with a {MANIFEST}. "
            "Choose another --out, or delete it yourself."
        )
    expected = _read_checksums(folder / MANIFEST)
    for path in sorted(folder.iterdir(), key=lambda path: (path.name in expected, path.name)):
        if path.name == MANIFEST:
            continue
        if path.name not in expected or not path.is_file():
            raise UserError(
                f"{folder} already exists, and replacing it would lose its {path.name}. Choose another --out."
            )
        if hub.file_sha256(path) != expected[path.name]:
            raise UserError(f"{path} has changed since it was exported. Move it away, or choose another --out.")


def replaceable_files(repository: str) -> hub.RemoteFiles:
    """Return the files that a push would replace, which must all be unchanged since an earlier push."""
    remote = hub.list_remote_files(repository, _MODEL_FILES)
    expected = _read_checksums(remote.paths[MANIFEST]) if MANIFEST in remote.paths else {}
    for name, checksum in sorted(remote.checksums.items()):
        if name != MANIFEST and checksum != expected.get(name):
            cause = "has changed since blankverse pushed it" if name in expected else "blankverse did not write"
            raise UserError(
                f"--push would replace {name} in {repository}, which {cause}. "
                "Delete it there, or push to another repository."
            )
    return remote


def _read_checksums(path: Path) -> Mapping[str, str]:
    stored = read_json(path)
    try:
        check_version(stored, FORMAT_VERSION, path)
        return dict(stored["sha256"])
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{path} lists no checksums, so its model is not replaced. Export somewhere else.") from None
