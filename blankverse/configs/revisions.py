"""Pinning the Hugging Face datasets that a config names, so that a run keeps reading one commit of each."""

from collections.abc import Mapping
from typing import Any

from blankverse.configs.schema import Config
from blankverse.storage.datasets import DatasetName, is_dataset


def list_datasets(config: Config) -> list[str]:
    sets = [files for files, _ in config.data.all_sets().values()]
    return list(dict.fromkeys(name for files in sets for name in files.files or () if is_dataset(name)))


def with_pinned_datasets(config: Config, pinned: Mapping[str, str]) -> Config:
    """Return a config in which the names of datasets have been replaced."""

    def replace(files: Any) -> Any:
        return files.model_copy(update={"files": files.files and tuple(pinned.get(one, one) for one in files.files)})

    if not pinned:
        return config
    groups = {
        key: {name: replace(one) for name, one in getattr(config.data, key).items()}
        for key in ("sources", "validation")
    }
    return config.model_copy(update={"data": replace(config.data).model_copy(update=groups)})


def with_stored_revisions(config: Config, stored: Config) -> Config:
    """Give each dataset that is not pinned to a commit the one that a stored run has read."""
    names = list_datasets(config)
    known = {DatasetName.parse(text).unpinned: text for text in list_datasets(stored) if text not in names}
    return with_pinned_datasets(
        config, {text: known[key] for text in names if (key := DatasetName.parse(text)) in known}
    )
