"""The settings with which files are read."""

from dataclasses import dataclass

from blankverse.configs.data import FilesConfig
from blankverse.data_pipeline.readers.errors import ParseError

READING_SETTINGS = tuple(name for name in FilesConfig.model_fields if name != "files")
DATA_FLAG = "--data"
"""The section of a command that takes its files by this flag, and the other settings as `data.KEY=VALUE`."""

_MOST_CHARACTERS = 100_000_000  # Twenty times the King James Bible.


@dataclass(frozen=True)
class ReadOptions:
    settings: FilesConfig
    section: str | None
    """The group of the config that the settings are in. None: they are a command's flags."""

    @property
    def limit(self) -> int:
        return self.settings.max_characters or _MOST_CHARACTERS

    @property
    def limit_in_bytes(self) -> int:
        """UTF-8 that is longer than this is surely over the limit."""
        return 4 * self.limit

    def spell(self, key: str, value: str | None = None) -> str:
        if self.section == DATA_FLAG:
            return DATA_FLAG if key == "files" else ReadOptions(self.settings, "data").spell(key, value)
        if self.section is not None:
            return f"{self.section}.{key}" if value is None else f"{self.section}.{key}={value}"
        if key == "files":
            return "FILES"
        flag = f"--{key.replace('_', '-')}"
        return flag if value in (None, "true") else f"{flag} {value}"

    def too_long(self, place: str | None, other_way: str = "Mend it") -> ParseError:
        hint = f"{other_way}, or raise {self.spell('max_characters')}"
        return ParseError(f"a record is over the limit of {self.limit:,} characters", place, hint=hint)
