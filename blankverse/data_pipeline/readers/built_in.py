"""The corpus that needs no files: the running Python's language reference and the source of its standard library."""

import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from blankverse.storage.listing import InputFile, list_files

REFERENCE = "python-reference"
_NOT_LIBRARY = {"test", "tests", "site-packages", "dist-packages", "idlelib", "lib2to3", "encodings", "pydoc_data"}


def formats() -> dict[InputFile, str]:
    root = Path(sysconfig.get_path("stdlib"))
    paths = {root / "pydoc_data/topics.py": REFERENCE} | dict.fromkeys(sorted(_library_files(root)), "code")
    return {list_files(str(path), stop_at="")[0]: kind for path, kind in paths.items()}


def reference() -> Iterable[str]:
    from pydoc_data.topics import topics

    return topics.values()


def _library_files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.is_dir() and path.name.isidentifier() and path.name not in _NOT_LIBRARY:
            yield from _library_files(path)
        elif path.suffix == ".py" and not path.name.startswith("_sysconfigdata"):
            yield path
