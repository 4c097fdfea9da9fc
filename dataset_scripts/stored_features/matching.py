"""Finds each input's features by its id."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from dataset_scripts.stored_features.files import open_features
from dataset_scripts.stored_features.locators import Locator
from dataset_scripts.tables.names import base_name, some, split_within, without_media_suffix
from modeling_captioning.media_features import naming

_NUMBERED = re.compile(r"(?:coco_[a-z]+\d{4}_)?0*(\d+)", re.ASCII)


def _stem(name: str) -> str:
    return unicodedata.normalize("NFC", without_media_suffix(name.replace("\\", "/")))


def _bare_name(name: str) -> str:
    return base_name(_stem(name)).casefold()


def _number(name: str) -> str:
    """COCO_val2014_000000000042.jpg is 42."""
    return match[1] if (match := _NUMBERED.fullmatch(_bare_name(name))) else _bare_name(name)


# From the strictest to the most forgiving. The first that finds anything decides.
_SPELLINGS = (str, _stem, _bare_name, _number)


class FeatureIndex:
    def __init__(self, paths: Sequence[str | os.PathLike[str]]) -> None:
        self.paths = list(dict.fromkeys(Path(os.path.abspath(Path(path).expanduser())) for path in paths))  # noqa: PTH100
        self.locators = [locator for path in self.paths for locator in _locators_in(path)]
        self._by_spelling: dict[object, dict[str, list[Locator]]] = {}
        self._owners: dict[Locator, tuple[str, bool]] = {}

    def find(self, names: Sequence[str], split: str | None = None) -> Locator:
        """For an input with these names, its id first. Without a match, reading the result says that it is missing."""
        for spelling in _SPELLINGS:
            for name in names:
                if found := self._index(spelling).get(spelling(name)):
                    return self._claim(names[0], self._only(name, found, split), is_exact=spelling is str)
        return Locator(names[0], self.paths[0])

    def require_a_match(self, names: Sequence[str]) -> None:
        if not self._owners:
            raise ValueError(
                f"No id of the data ({some(list(names), 3)}) is among those of --features "
                f"({some([locator.id for locator in self.locators], 3)}). Name the features of this data, or its "
                "column of ids with --file-column."
            )

    def _index(self, spelling: object) -> dict[str, list[Locator]]:
        if spelling not in self._by_spelling:
            index = self._by_spelling[spelling] = defaultdict(list)
            for locator in self.locators:
                index[spelling(locator.id)].append(locator)  # type: ignore[operator]
        return self._by_spelling[spelling]

    def _only(self, name: str, found: list[Locator], split: str | None) -> Locator:
        if len(found) > 1 and split:
            found = [locator for locator in found if _split_of(locator) == split] or found
        if len(found) > 1:
            places = some([f"{locator.id} in {locator.path}" for locator in found])
            raise ValueError(f"{name!r} matches {len(found)} stored features: {places}. Keep one, or rename them.")
        return found[0]

    def _claim(self, name: str, locator: Locator, is_exact: bool) -> Locator:
        """A forgiving match must not give cats/1.jpg and dogs/1.jpg the same features."""
        owner, was_exact = self._owners.setdefault(locator, (name, is_exact))
        if _stem(owner) != _stem(name) and not (is_exact and was_exact):
            raise ValueError(
                f"{owner!r} and {name!r} both match the features {locator.id!r} in {locator.path}. Store each "
                "input's features under its whole id."
            )
        return locator


def _split_of(locator: Locator) -> str | None:
    return split_within(locator.path.parent.name if locator.is_own_file else locator.path.name)


def _locators_in(path: Path) -> list[Locator]:
    with naming(f"--features {path}"):
        found = list(_array_files(path)) if path.is_dir() else [Locator(n, path) for n in open_features(path).places]
    if not found:
        raise ValueError(f"--features {path} holds no features. A folder needs an ID.npy or ID.npz for each input.")
    return found


def _array_files(folder: Path) -> Iterator[Locator]:
    for file in sorted(folder.rglob("*.[nN][pP][yYzZ]")):
        relative = file.relative_to(folder)
        if not any(part.startswith((".", "__MACOSX")) for part in relative.parts):
            yield Locator(relative.with_suffix("").as_posix(), file, is_own_file=True)
