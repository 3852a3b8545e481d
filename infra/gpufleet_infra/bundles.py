"""Builds a function's folder without Docker: pinned packages, gpufleet's code, bytecode and the config.

The same inputs give the same bytes wherever the folder is built, so an unchanged function is not redeployed.
"""

import json
import os
import shutil
import subprocess
from functools import cache
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from uv import find_uv_bin

import gpufleet
import gpufleet_schemas
from gpufleet.config import Config
from gpufleet.handlers.deployment import CONFIG_FILE
from gpufleet_infra.recipes import RECIPES
from gpufleet_infra.runtime import PYTHON_VERSION, BuildError, runtime_python

_PLATFORMS = {"arm64": "aarch64-manylinux_2_28", "x86_64": "x86_64-manylinux_2_28"}
# Scripts and install records name the building machine; the rest is never read at run time.
_LEFT_OUT = ("bin", ".lock", "*.dist-info/RECORD", "*.dist-info/uv_*.json", "**/*.pyi", "**/__pycache__")


def write_config(config: Config, folder: Path) -> None:
    # Only reports use these, and a function has neither the time zones nor every cloud to check them with.
    table = {key: value for key, value in config.as_table().items() if key not in ("timezone", "rate")}
    (folder / CONFIG_FILE).write_text(json.dumps(table), encoding="utf-8")


def write_code(bundle: str, architecture: str, folder: Path) -> None:
    for part in (dependencies(bundle, architecture), _own_code().name):
        shutil.copytree(part, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    # Lambda runs as another user, and the zip keeps whatever a strict umask left.
    for path in folder.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)


@cache
def _own_code() -> TemporaryDirectory[str]:
    """Compiled once for all the functions of a synth, and removed at exit."""
    scratch = TemporaryDirectory()
    for package in (gpufleet, gpufleet_schemas):
        ignored = shutil.ignore_patterns("__pycache__", "cli", ".*", "bundle.*")
        shutil.copytree(package.__path__[0], Path(scratch.name) / package.__name__, ignore=ignored)
    _compile(Path(scratch.name))
    return scratch


def dependencies(bundle: str, architecture: str) -> Path:
    """Built once for each state of the pins, the recipe and this file; the config plays no part."""
    pins, kept = RECIPES[bundle].pins, RECIPES[bundle].kept
    inputs = (pins.read_bytes(), Path(__file__).read_bytes(), kept, PYTHON_VERSION)
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpufleet"
    built = home / f"{bundle}-{architecture}-{sha256(repr(inputs).encode()).hexdigest()[:16]}"
    if built.exists():
        return built
    home.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=home) as scratch:
        folder = Path(scratch) / "packages"
        _run(
            f"install the packages of the {bundle} bundle",
            *(find_uv_bin(), "pip", "install", "--quiet", "--no-deps", "--require-hashes"),
            *("--only-binary", ":all:", "--python", runtime_python(), "--target", str(folder)),
            *("--python-platform", _PLATFORMS[architecture], "--requirements", str(pins)),
        )
        _prune(folder, kept)
        _compile(folder)
        try:
            folder.rename(built)
        except OSError:
            if not built.exists():  # Another synth may have finished first.
                raise
    return built


def _prune(folder: Path, kept: dict[str, list[str]]) -> None:
    for parent, names in kept.items():
        for child in list((folder / parent).iterdir()):
            if child.is_dir() and child.name not in names:
                shutil.rmtree(child)
    for pattern in _LEFT_OUT:
        for path in list(folder.glob(pattern)):
            (shutil.rmtree if path.is_dir() else Path.unlink)(path)


def _compile(folder: Path) -> None:
    # Zipping resets file times, which would void the default kind of bytecode.
    _run(
        "compile bytecode",
        *(runtime_python(), "-I", "-m", "compileall", "-q", "--invalidation-mode", "unchecked-hash"),
        *("-s", str(folder), "-p", "/var/task", str(folder)),
    )


def _run(purpose: str, *command: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise BuildError(f"could not {purpose}:\n{done.stdout}{done.stderr}")
