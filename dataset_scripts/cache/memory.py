"""Remembers a fact about each of many keys, such as files or captions, for as long as its stamp stays the same."""

import logging
import os
import sqlite3
from contextlib import suppress
from typing import Self

from dataset_scripts.cache.location import cache_root

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_WRITES_PER_COMMIT = 500


class Memory:
    """Processes may share it. If the cache is unusable, the work is only done again."""

    def __init__(self, fact: str) -> None:
        self._path = cache_root() / "files" / f"{fact}-v{_FORMAT_VERSION}.sqlite"
        self._unsaved: list[tuple[bytes, str, str]] = []
        self._database: sqlite3.Connection | None = None

    def __enter__(self) -> Self:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self._path, timeout=60)
            self._database.execute("CREATE TABLE IF NOT EXISTS facts (path BLOB PRIMARY KEY, stamp TEXT, value TEXT)")
        except (sqlite3.Error, OSError) as error:
            self._give_up(error)
        return self

    def __exit__(self, *_: object) -> None:
        self._save()
        if self._database:
            self._database.close()

    def recall(self, key: str, stamp: str) -> str | None:
        if not self._database:
            return None
        try:
            query = "SELECT value FROM facts WHERE path = ? AND stamp = ?"
            found = self._database.execute(query, (os.fsencode(key), stamp)).fetchall()
        except sqlite3.Error as error:
            self._give_up(error)
            return None
        return found[0][0] if found else None

    def remember(self, key: str, stamp: str, value: str) -> None:
        self._unsaved.append((os.fsencode(key), stamp, value))
        if len(self._unsaved) >= _WRITES_PER_COMMIT:
            self._save()

    def _save(self) -> None:
        facts, self._unsaved = self._unsaved, []
        if self._database and facts:
            try:
                with self._database:
                    self._database.executemany("INSERT OR REPLACE INTO facts VALUES (?, ?, ?)", facts)
            except sqlite3.Error as error:
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        if self._database:
            self._database.close()
        self._database = None
        if getattr(error, "sqlite_errorname", None) in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
            with suppress(OSError):
                self._path.unlink(missing_ok=True)
                logger.info("%s was damaged, and will be made again.", self._path)
                return
        logger.warning(
            "%s cannot be used (%s), so its work is done again on every run. "
            "Delete it, or set CAPTIONER_CACHE to a folder that you can write to.",
            *(self._path, error),
        )
