"""The settings for reading files, and how error messages name them."""

from dataclasses import dataclass

from blankverse.configs.data import FilesConfig
from blankverse.data_pipeline.readers.errors import ParseError

READING_SETTINGS = tuple(name for name in FilesConfig.model_fields if name != "files")
DATA_FLAG = "--data"
"""The section of a command that takes its files from this flag, and the other settings as `data.KEY=VALUE`."""

_DEFAULT_MAX_CHARACTERS = 100_000_000  # Twenty times the King James Bible.
_IMPLICIT_DEFAULTS = {"split": "file", "sentences": "find", "encoding": "utf-8", "skip_bad": False}


def is_default_setting(settings: FilesConfig, name: str) -> bool:
    """Return whether a reading setting is unset, or has the value that leaving it unset implies."""
    return getattr(settings, name) in (None, _IMPLICIT_DEFAULTS.get(name))


@dataclass(frozen=True)
class ReadOptions:
    """Reading settings, and the config section that holds them. With no section, they are a command's flags."""

    settings: FilesConfig
    section: str | None

    @property
    def max_characters(self) -> int:
        """The maximum length of a record."""
        return self.settings.max_characters or _DEFAULT_MAX_CHARACTERS

    @property
    def max_bytes(self) -> int:
        """The length above which UTF-8 text certainly exceeds `max_characters`."""
        return 4 * self.max_characters

    def setting(self, key: str, value: str | None = None) -> str:
        """Return a setting as the user would type it, such as `data.split=line` or `--split line`."""
        if self.section is None:
            flag = "FILES" if key == "files" else f"--{key.replace('_', '-')}"
            return flag if value in (None, "true") else f"{flag} {value}"
        if self.section == DATA_FLAG and key == "files":
            return DATA_FLAG
        section = "data" if self.section == DATA_FLAG else self.section
        return f"{section}.{key}" if value is None else f"{section}.{key}={value}"

    def too_long_error(self, location: str | None, hint: str = "Fix it") -> ParseError:
        cause = f"a record is over the limit of {self.max_characters:,} characters"
        return ParseError(cause, location, hint=f"{hint}, or raise {self.setting('max_characters')}")
