"""Hugging Face datasets by name, as `dataset://OWNER/NAME[@REVISION][:CONFIG[:SPLIT]]`.

A name resolves to the data files of one commit, which are then read as streams like any other hf:// files.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from blankverse.errors import UserError, suggest
from blankverse.storage.io_errors import wrap_io_errors

SCHEME = "dataset://"

_NAME = re.compile(rf"{SCHEME}((?:\w[\w.-]*/)?\w[\w.-]*)(?:@([\w./=-]+))?(?::([^:/]*)(?::([\w.-]+))?)?")
_DATA_FILE = re.compile(r"\.(parquet|arrow|jsonl?|ndjson|csv|tsv|txt)(\.(gz|zst|bz2|xz))?$")
_METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "config.json", "state.json")
# The words by which the Hub assigns a file to a split, if the dataset's card lists no files.
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}


class DatasetName(NamedTuple):
    repository: str
    revision: str | None
    config: str | None
    split: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        if (found := _NAME.fullmatch(text)) is None:
            raise UserError(f"{text} is not a dataset's name. Write it as {SCHEME}OWNER/NAME[@REVISION]:CONFIG:SPLIT.")
        return cls(found[1], found[2], found[3] or None, found[4])

    @property
    def is_pinned(self) -> bool:
        """Whether the revision is a commit, perhaps after the branch or tag that gave it, as in v2=COMMIT."""
        return re.fullmatch("(.+=)?[0-9a-f]{40}", self.revision or "") is not None

    @property
    def unpinned(self) -> Self:
        """The name as it was before it was pinned."""
        return self._replace(revision=(self.revision or "").rpartition("=")[0] or None) if self.is_pinned else self

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"{SCHEME}{self.repository}{revision}:{self.config or ''}:{self.split or ''}".rstrip(":")


def is_dataset(name: str) -> bool:
    return name.startswith(SCHEME)


def pin(text: str) -> str:
    """Return a dataset's name with the commit that its revision stands for now."""
    name = DatasetName.parse(text)
    if name.is_pinned:
        return text
    return str(name._replace(revision="=".join(filter(None, [name.revision, _fetch_info(name).sha]))))


def list_dataset(text: str) -> list[dict[str, Any]]:
    """Return the `HfFileSystem` entries of a split's files, in order. Their names include the commit."""
    import huggingface_hub

    name = DatasetName.parse(text)
    info, filesystem = _fetch_info(name), open_filesystem()
    root = f"datasets/{name.repository}@{info.sha}"
    with _hub_errors(name):
        if info.gated or info.private:
            huggingface_hub.auth_check(name.repository, repo_type="dataset")  # A gated dataset's listing is public.
        config = _select_config(
            name, (info.card_data and info.card_data.get("configs")) or [{"config_name": "default"}]
        )
        folder = "/".join([root, *filter(None, [config.get("data_dir", "").strip("/")])])

        def expand(pattern: str) -> list[dict[str, Any]]:
            # The Hub allows ** within a component, and fsspec does not.
            pattern = re.sub(r"\*\*(?=[^/])", "**/*", pattern.removeprefix("./"))
            entries = filesystem.glob(f"{folder}/{pattern}", detail=True)
            return [entry for path, entry in sorted(entries.items()) if _is_data(entry, path.removeprefix(root))]

        if patterns := _patterns_by_split(config.get("data_files")):
            entries = [entry for pattern in _select_split(name, patterns) for entry in expand(pattern)]
        else:
            entries = _select_split(name, _group_by_split(expand("**"), folder))
    if not entries:
        raise UserError(
            f"{name} has no Parquet, JSON, CSV or text files. If it is built by a script, use the Hub's conversion: "
            f"hf://datasets/{name.repository}@refs/convert/parquet/CONFIG/SPLIT"
        )
    return entries


def open_filesystem() -> Any:
    import huggingface_hub

    return huggingface_hub.HfFileSystem(skip_instance_cache=True)


def _fetch_info(name: DatasetName) -> Any:
    import huggingface_hub

    with _hub_errors(name):
        return huggingface_hub.HfApi().dataset_info(
            name.repository,
            revision=name.revision and name.revision.rpartition("=")[2],
            expand=["sha", "cardData", "gated", "private"],
        )


@contextlib.contextmanager
def _hub_errors(name: DatasetName) -> Iterator[None]:
    from huggingface_hub import errors

    with wrap_io_errors("read", str(name), "Check the network, and that HF_HUB_OFFLINE is not set."):
        try:
            yield
        except errors.GatedRepoError:
            raise UserError(
                f"the dataset {name.repository} is gated. Accept its terms on its page on the Hub, and then run "
                "`hf auth login` or set HF_TOKEN."
            ) from None
        except errors.RepositoryNotFoundError:
            raise UserError(
                f"the Hub has no dataset {name.repository}, or it is private. Check the name, or run `hf auth login`."
            ) from None
        except errors.RevisionNotFoundError:
            raise UserError(f"the dataset {name.repository} has no revision {name.revision}. Check it.") from None


def _select_config(name: DatasetName, configs: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    by_name = {str(config.get("config_name", "default")): config for config in configs}
    defaults = [
        key for key, config in by_name.items() if config.get("default") or key == "default" or len(configs) == 1
    ]
    if (chosen := name.config or next(iter(defaults), None)) in by_name:
        return by_name[chosen]
    problem = f"has no configuration {name.config}" if name.config else "has several configurations and no default"
    raise UserError(
        f"the dataset {name.repository} {problem}. Write {name._replace(config='CONFIG')}. "
        f"{suggest(name.config or '', by_name)}"
    )


def _select_split(name: DatasetName, splits: Mapping[str, list[Any]]) -> list[Any]:
    if (split := name.split or "train") in splits or not splits:
        return splits.get(split, [])
    raise UserError(f"{name} has no split {split}. Write {name._replace(split='SPLIT')}. {suggest(split, splits)}")


def _patterns_by_split(data_files: Any) -> dict[str, list[str]]:
    """Read a card's `data_files`: a glob, a list of them, or a list of splits that each have either as `path`."""

    def as_list(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value] if value else []

    entries = as_list(data_files)
    if entries and not isinstance(entries[0], dict):
        return {"train": entries}
    return {str(entry["split"]): as_list(entry["path"]) for entry in entries}


def _is_data(entry: Mapping[str, Any], path: str) -> bool:
    is_side_file = "/." in path or path.rpartition("/")[2] in _METADATA_FILES
    return entry["type"] == "file" and bool(_DATA_FILE.search(path)) and not is_side_file


def _group_by_split(entries: list[dict[str, Any]], folder: str) -> dict[str, list[dict[str, Any]]]:
    """Assign files to splits by the first rule that matches any: shard names, folder names, then file names."""
    paths = [entry["name"].removeprefix(folder) for entry in entries]
    shards = (re.match(r"/data/(\w+)-\d{5}-of-\d{5}", path) for path in paths)
    rules = [{found[1]: rf"^/data/{found[1]}-\d{{5}}-of-\d{{5}}" for found in shards if found}]
    for rest in (r"([-._ \d][^/]*)?/", r"[-._ \d][^/]*$"):
        rules.append({split: rf"[-._ \d/]({words}){rest}" for split, words in _SPLIT_WORDS.items()})
    for rule in [*rules, {"train": ""}]:
        matches = {
            split: [entry for entry, path in zip(entries, paths, strict=True) if re.search(pattern, path)]
            for split, pattern in rule.items()
        }
        if splits := {split: files for split, files in matches.items() if files}:
            return splits
    return {}
