"""JAX's persistent compilation cache."""

import contextlib
import hashlib
from pathlib import Path

import jax
from jax._src import compilation_cache
from jax._src.compilation_cache_interface import CacheInterface

from blankverse.data_pipeline.cache import cache_folder
from blankverse.storage.files import write_file


class CheckedCache(CacheInterface):
    """A cache whose entries are written atomically and carry a hash, so that a corrupt one is compiled again.

    JAX's own cache writes in place and never replaces an entry, so a kill or a full disk would spoil one for good.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def get(self, key: str) -> bytes | None:
        try:
            stored = (self._path / f"{key}-cache").read_bytes()
        except OSError:
            return None
        return stored[32:] if hashlib.sha256(stored[32:]).digest() == stored[:32] else None

    def put(self, key: str, value: bytes) -> None:
        with contextlib.suppress(OSError):  # A full or read-only cache only costs the next run a compilation.
            self._path.mkdir(parents=True, exist_ok=True)
            write_file(self._path / f"{key}-cache", hashlib.sha256(value).digest() + value)


def use_compilation_cache(cache_dir: str | None) -> None:
    """Cache compiled programs in blankverse's cache folder, unless the user has given JAX a cache of their own."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = cache_folder(cache_dir) / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        # JAX has no public way to supply a cache.
        usual = compilation_cache.get_file_cache
        compilation_cache.get_file_cache = lambda path: (
            (CheckedCache(folder), path) if path == str(folder) else usual(path)
        )
