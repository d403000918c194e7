"""Packaging a job's code as wheels, from the installed packages, so that no source tree or build step is needed.

The wheels are written here because `wheel` and `distlib` write only to a disk, and timestamp what they write.
"""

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
from pathlib import Path

from blankverse.configs.schema import Config
from blankverse.configs.timeline import lay_out
from blankverse.errors import UserError
from blankverse.objectives.registry import get_host_class, is_findable

_WHEEL = "Wheel-Version: 1.0\nGenerator: blankverse\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
# The packages whose versions can change a run's results or its files.
_PINNED = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy", "sentencepiece", "tokenizers")
_JAX_TRITON = "jax-triton>=0.4.1,<0.5; python_version >= '3.12'"

_package_distributions = functools.cache(importlib.metadata.packages_distributions)


def build_wheels(config: Config) -> dict[str, bytes]:
    """Build reproducible wheels of blankverse, the objective's package and `launch.packages`, keyed by file name."""
    objective_packages = []
    for name in dict.fromkeys([config.objective.name, *(phase.config.objective.name for phase in lay_out(config))]):
        host_class = get_host_class(name)
        if not is_findable(name) or host_class.__module__ == "__main__":
            raise UserError(
                f"objective.name={name} is registered only in this process. "
                "Name it by import path, as package.module:Class, or by an entry point."
            )
        objective_packages += [re.split(r"[.:]", path)[0] for path in (host_class.__module__, host_class.device_half)]
    packages: dict[str, list[str]] = {}
    for package in dict.fromkeys(["blankverse", *objective_packages, *config.launch.packages]):
        packages.setdefault(_package_distributions().get(package, [package])[0], []).append(package)
    return dict(_build_wheel(distribution, names) for distribution, names in packages.items())


def build_snapshot(config: Config, folder: Path) -> tuple[Path, dict[Path, str | bytes]]:
    """Return a folder for PYTHONPATH and the files to write there, for hosts that share this machine's disk.

    A job that waits in a queue or restarts then runs the code as it was submitted, regardless of later edits.
    """
    if os.pathsep in str(folder):
        raise UserError(f"{folder} is added to the hosts' PYTHONPATH, so it cannot contain a colon. Change run.dir.")
    wheels = build_wheels(config)
    root = folder / f"code-{hash_contents(*wheels.values())}"
    archives = [zipfile.ZipFile(io.BytesIO(wheel)) for wheel in wheels.values()]
    return root, {root / name: archive.read(name) for archive in archives for name in archive.namelist()}


def hash_contents(*contents: str | bytes) -> str:
    encoded = (content.encode() if isinstance(content, str) else content for content in contents)
    return hashlib.sha256(b"".join(encoded)).hexdigest()[:12]


def pin_requirements(config: Config, is_tpu: bool) -> str:
    pinned = [f"{name}=={importlib.metadata.version(name)}" for name in _PINNED]
    # CUDA 12 runs on every driver that GKE installs, and Google's NCCL plugins link its runtime.
    extras = ["jax[tpu]"] if is_tpu else ["jax[cuda12]", _JAX_TRITON]
    if config.log.wandb:
        extras.append("wandb")
    return "\n".join([*pinned, *extras, ""])


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def _build_wheel(distribution: str, packages: list[str]) -> tuple[str, bytes]:
    files = {name: content for package in packages for name, content in _read_sources(package).items()}
    try:
        installed = importlib.metadata.distribution(distribution)
        version, requires, entry_points = installed.version, installed.requires, installed.read_text("entry_points.txt")
    except importlib.metadata.PackageNotFoundError:  # A plain folder on the path.
        version, requires, entry_points = "0", None, None
    stem = f"{re.sub(r'[-_.]+', '_', distribution)}-{version}"
    metadata = ["Metadata-Version: 2.1", f"Name: {distribution}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requires or () if "extra ==" not in requirement]
    dist_info = {"METADATA": "\n".join([*metadata, ""]), "WHEEL": _WHEEL, "entry_points.txt": entry_points or ""}
    files |= {f"{stem}.dist-info/{name}": text.encode() for name, text in dist_info.items()}

    def record_line(name: str, content: bytes) -> str:
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        return f"{name},sha256={digest},{len(content)}\n"

    record = f"{stem}.dist-info/RECORD"
    files[record] = ("".join(record_line(*item) for item in files.items()) + f"{record},,\n").encode()
    return f"{stem}-py3-none-any.whl", _zip(files)


def _read_sources(package: str) -> dict[str, bytes]:
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    if spec is None or not (spec.submodule_search_locations or spec.has_location):
        raise UserError(f"launch.packages: cannot import {package}. Use the package's import name.")
    if not spec.submodule_search_locations:
        return {Path(str(spec.origin)).name: Path(str(spec.origin)).read_bytes()}
    # Hidden files are skipped because they often hold credentials.
    return {
        f"{package}/{path.relative_to(root).as_posix()}": path.read_bytes()
        for root in map(Path, spec.submodule_search_locations)
        for path in sorted(root.rglob("*"))
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in path.relative_to(root).parts)
    }


def _zip(files: dict[str, bytes]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, file in files.items():
            entry = zipfile.ZipInfo(name)  # It has a fixed date, so the bytes are reproducible.
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, file, zipfile.ZIP_DEFLATED)
    return content.getvalue()
