"""The versions that a record or `--version` states."""

from importlib.metadata import PackageNotFoundError, version


def installed_version(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:  # Run from a checkout.
        return "unknown"
