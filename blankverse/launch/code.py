"""The code that a job runs, as wheels. They are packed from what is installed, so no source tree or build is needed."""

import base64
import functools
import hashlib
import importlib.metadata
import importlib.util
import io
import os
import re
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path

from blankverse.configs.schema import Config
from blankverse.errors import UserError
from blankverse.objectives.registry import get_host_class, is_findable

_WHEEL = "Wheel-Version: 1.0\nGenerator: blankverse\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
# Those whose versions can change a run's numbers or its files.
_PINNED = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy", "sentencepiece", "tokenizers")
_JAX_TRITON = "jax-triton>=0.4.1,<0.5; python_version >= '3.12'"


def build_wheels(config: Config) -> dict[str, bytes]:
    """Ours, the objective's and those of `launch.packages`, by file name. The same code gives the same bytes."""
    host_class = get_host_class(config.objective.name)
    if not is_findable(config.objective.name) or host_class.__module__ == "__main__":
        raise UserError(
            f"objective.name={config.objective.name} is known to this process alone. "
            "Name it by import path, as package.module:Class, or by an entry point."
        )
    own = [re.split(r"[.:]", name)[0] for name in (host_class.__module__, host_class.device_half)]
    packages: dict[str, list[str]] = {}
    for package in dict.fromkeys(["blankverse", *own, *config.launch.packages]):
        packages.setdefault(_owners().get(package, [package])[0], []).append(package)
    return dict(_wheel(distribution, names) for distribution, names in packages.items())


def build_snapshot(config: Config, folder: Path) -> tuple[Path, dict[Path, str | bytes]]:
    """For hosts that share this machine's disk and packages: a folder for PYTHONPATH, and the files to put in it.

    A job that waits in a queue, or restarts, then runs the code that was submitted and not that of later edits.
    """
    if os.pathsep in str(folder):
        raise UserError(f"{folder} is to go on the hosts' PYTHONPATH, so it cannot contain a colon. Change run.dir.")
    packed = build_wheels(config)
    root, archives = (
        folder / f"code-{hash_files(packed)}",
        [zipfile.ZipFile(io.BytesIO(one)) for one in packed.values()],
    )
    return root, {root / name: archive.read(name) for archive in archives for name in archive.namelist()}


def hash_files(files: Mapping[str, bytes]) -> str:
    return hashlib.sha256(b"".join(files.values())).hexdigest()[:12]


def pin_requirements(config: Config, is_tpu: bool) -> str:
    pinned = [f"{name}=={importlib.metadata.version(name)}" for name in _PINNED]
    # CUDA 12 runs on every driver that GKE installs, and Google's NCCL plugins link its runtime.
    extras = ["jax[tpu]"] if is_tpu else ["jax[cuda12]", _JAX_TRITON]
    if config.log.wandb:
        extras.append("wandb")
    return "\n".join([*pinned, *extras, ""])


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


@functools.cache
def _owners() -> Mapping[str, list[str]]:
    return importlib.metadata.packages_distributions()


def _wheel(distribution: str, packages: list[str]) -> tuple[str, bytes]:
    files = {name: content for package in packages for name, content in _sources(package).items()}
    try:
        installed = importlib.metadata.distribution(distribution)
        version, requires, entry_points = installed.version, installed.requires, installed.read_text("entry_points.txt")
    except importlib.metadata.PackageNotFoundError:  # A plain folder on the path.
        version, requires, entry_points = "0", None, None
    stem = f"{re.sub(r'[-_.]+', '_', distribution)}-{version}"
    metadata = ["Metadata-Version: 2.1", f"Name: {distribution}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {one}" for one in requires or () if "extra ==" not in one]
    described = {"METADATA": "\n".join([*metadata, ""]), "WHEEL": _WHEEL, "entry_points.txt": entry_points or ""}
    files |= {f"{stem}.dist-info/{name}": text.encode() for name, text in described.items()}

    def listed(name: str, content: bytes) -> str:
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        return f"{name},sha256={digest},{len(content)}\n"

    record = f"{stem}.dist-info/RECORD"
    files[record] = ("".join(listed(*item) for item in files.items()) + f"{record},,\n").encode()
    return f"{stem}-py3-none-any.whl", _zipped(files)


def _sources(package: str) -> dict[str, bytes]:
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    if spec is None or not (spec.submodule_search_locations or spec.has_location):
        raise UserError(f"launch.packages: cannot import {package}. Give the name that you import it by.")
    if not spec.submodule_search_locations:
        return {Path(str(spec.origin)).name: Path(str(spec.origin)).read_bytes()}
    # Hidden files are where people keep their keys.
    return {
        f"{package}/{path.relative_to(root).as_posix()}": path.read_bytes()
        for root in map(Path, spec.submodule_search_locations)
        for path in sorted(root.rglob("*"))
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in path.relative_to(root).parts)
    }


def _zipped(files: dict[str, bytes]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, file in files.items():
            entry = zipfile.ZipInfo(name)  # With no date.
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, file, zipfile.ZIP_DEFLATED)
    return content.getvalue()
