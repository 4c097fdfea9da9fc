"""Tags with the tagger that ships in the package, and remembers each caption's tags on disk."""

import logging
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash
from tqdm import tqdm

from dataset_scripts.cache_location import cache_root

if TYPE_CHECKING:
    from dataset_scripts.supertags.tagger import Supertagger

logger = logging.getLogger(__name__)

WEIGHTS = Path(__file__).parent / "bundled" / "tagger.safetensors"
_CACHE_VERSION = 1  # Raise it when the same weights would give other tags.
_CHUNK = 8192

Words = tuple[str, ...]


@cache
def load_tagger() -> "Supertagger":
    from dataset_scripts.supertags.tagger import Supertagger  # Cached tags need no model.

    return Supertagger.load(WEIGHTS)


def weights_fingerprint() -> str:
    return xxhash.xxh3_64_hexdigest(WEIGHTS.read_bytes())


def tag_with_cache(sentences: Sequence[Words]) -> dict[Words, list[str]]:
    store = _TagCache(cache_root() / "supertags" / f"v{_CACHE_VERSION}-{weights_fingerprint()}.sqlite")
    tagged = store.read(sentences)
    for chunk in _tag_in_chunks([words for words in sentences if words not in tagged]):
        store.write(chunk)
        tagged |= chunk
    return tagged


def _tag_in_chunks(sentences: list[Words]) -> Iterator[dict[Words, list[str]]]:
    if not sentences:
        return
    tagger = load_tagger()
    sentences = sorted(sentences, key=len)  # Like lengths together fill the batches.
    with tqdm(total=len(sentences), desc="Supertagging", unit="caption", delay=2, disable=None) as progress:
        for start in range(0, len(sentences), _CHUNK):
            chunk = sentences[start : start + _CHUNK]
            readable = [words for words in chunk if tagger.can_read(words)]
            masked = {words: [""] * len(words) for words in chunk}
            yield masked | dict(zip(readable, tagger.tag(readable), strict=True))
            progress.update(len(chunk))


class _TagCache:
    """A row for each caption, so any subset of a data set finds its tags. If it cannot be used, tagging goes on."""

    def __init__(self, path: Path) -> None:
        self._path, self._usable = path, True

    def read(self, sentences: Sequence[Words]) -> dict[Words, list[str]]:
        found = {}
        try:
            with closing(self._connect()) as database, database:
                database.execute("BEGIN")  # One lock for all the look-ups.
                for words in sentences:
                    if row := database.execute("SELECT tags FROM tags WHERE words = ?", [" ".join(words)]).fetchone():
                        found[words] = row[0].split(" ")
        except (sqlite3.Error, OSError) as error:
            self._give_up(error)
        return {words: tags for words, tags in found.items() if len(tags) == len(words)}

    def write(self, tagged: dict[Words, list[str]]) -> None:
        if not self._usable:
            return
        try:
            with closing(self._connect()) as database, database:
                rows = ((" ".join(words), " ".join(tags)) for words, tags in tagged.items())
                database.executemany("INSERT OR REPLACE INTO tags VALUES (?, ?)", rows)
        except (sqlite3.Error, OSError) as error:
            self._give_up(error)

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(self._path, timeout=60)
        database.execute("CREATE TABLE IF NOT EXISTS tags (words TEXT PRIMARY KEY, tags TEXT) WITHOUT ROWID")
        return database

    def _give_up(self, error: Exception) -> None:
        self._usable = False
        logger.warning(
            f"Tagging without the cache {self._path}: {error}. Delete it, or set CAPTIONER_CACHE to a writable folder."
        )
