"""A row's `file` says where its stored features are, so that they are read only when a batch needs them."""

from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

_SHARED, _OWN = "features://", "array://"


class Locator(NamedTuple):
    """`features://ID@PATH` is the entry ID of a file with many. `array://ID@PATH` is a file with that input alone."""

    id: str
    path: Path
    is_own_file: bool = False

    def __str__(self) -> str:
        return f"{_OWN if self.is_own_file else _SHARED}{quote(self.id, errors='surrogatepass')}@{self.path}"


def is_locator(file: str) -> bool:
    return file.startswith((_SHARED, _OWN))


def parse_locator(file: str) -> Locator:
    name, _, path = file.partition("://")[2].partition("@")
    return Locator(unquote(name, errors="surrogatepass"), Path(path), file.startswith(_OWN))


def has_stored_features(data: Any) -> bool:
    """Of a `Dataset` or `DatasetDict` from `load_captions`."""
    splits = data.values() if isinstance(data, dict) else [data]
    return any(is_locator(rows[0]["file"]) for rows in splits if len(rows))
