"""Packages that are imported on first use."""

import importlib.metadata
from types import ModuleType

from deepml._warnings import is_remaking


def require(module: str, purpose: str, package: str | None = None) -> ModuleType:
    try:
        # On Python 3.10, importlib takes a lock each time, whose release can swallow Ctrl-C.
        return __import__(module, fromlist=["__name__"])
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise ImportError(f"{purpose} needs {package}: pip install {package}") from error


def require_early(module: str, purpose: str) -> None:
    """Fail in a constructor, and not after an epoch of training. A stored metric still opens."""
    if not is_remaking():
        require(module, purpose)


def with_version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:  # As in a checkout that is not installed.
        return package
