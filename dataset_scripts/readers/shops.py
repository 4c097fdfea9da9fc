"""The product tables of WooCommerce and Shopify: several pictures in one cell, and descriptions in HTML."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from html.parser import HTMLParser
from typing import Any

from dataset_scripts.tables.names import is_media_name, plain
from dataset_scripts.tables.table import Table, html_cell, mostly, spaced_cell

logger = logging.getLogger(__name__)

_SHOP_COLUMNS = ({"sku", "images", "shortdescription"}, {"handle", "imagesrc"}, {"urlhandle", "productimageurl"})
_SHOP_LINK = re.compile(r"/wp-content/uploads/|//cdn\.shopify\.com/")  # The columns may be in any language.
_BETWEEN_FILES = re.compile(r"(?<=\w)\s*[,;|]\s*")
_INLINE_TAGS = {"a", "abbr", "b", "code", "em", "font", "i", "mark", "s", "small", "span", "strong", "sub", "sup", "u"}


def with_first_pictures(table: Table, file_column: str) -> Table:
    """The others are mostly packaging, size charts and details, which the description does not fit."""
    firsts = [_first_of_several(row.get(file_column)) for row in table.rows]
    if not (count := sum(map(bool, firsts))):
        return table
    logger.info("%s: %d cells of %r name several pictures. The first is read.", table.source, count, file_column)
    rows = [{**row, file_column: first} if first else row for row, first in zip(table.rows, firsts, strict=True)]
    return replace(table, rows=rows)


def _first_of_several(cell: Any) -> str | None:
    names = _BETWEEN_FILES.split(cell.strip()) if isinstance(cell, str) else []
    return names[0] if len(names) > 1 and all(map(is_media_name, names)) else None


def with_plain_descriptions(table: Table, file_column: str, caption_columns: list[str]) -> Table:
    """In any other table, markup stays: it may be what the model is to write."""
    if not _is_of_shop(table, file_column):
        return table
    rows = [
        row | {name: _plain_text(row[name]) for name in caption_columns if isinstance(row.get(name), str)}
        for row in table.rows
    ]
    if rows != table.rows:
        logger.info("%s is a shop's table, so its descriptions are read as plain text, without HTML.", table.source)
    return replace(table, rows=rows)


def shop_cell_writer(table: Table, file_column: str, column: str) -> Callable[[str], str] | None:
    """What makes a caption into a cell, if the table is a shop's. Neither shop takes an apostrophe off such a text."""
    if not _is_of_shop(table, file_column):
        return None
    return spaced_cell if re.search("alt|seo|title|name", plain(column)) else html_cell


def rows_without(table: Table, file_column: str, column: str) -> set[int]:
    """Shopify gives each further picture of a product a row, which has the picture's alt text and no other text."""
    handle = next((name for name in table.columns if plain(name) in ("handle", "urlhandle")), None)
    if not handle or "alt" in plain(column) or not _is_of_shop(table, file_column):
        return set()
    firsts: dict[str, int] = {}
    handles = enumerate(row.get(handle) for row in table.rows)
    return {index for index, name in handles if name and firsts.setdefault(name, index) != index}


def _is_of_shop(table: Table, file_column: str) -> bool:
    has_shop_columns = any(names <= set(map(plain, table.columns)) for names in _SHOP_COLUMNS)
    return has_shop_columns or mostly(table, file_column, lambda cell: bool(_SHOP_LINK.search(str(cell))))


def _plain_text(markup: str) -> str:
    parser = _VisibleText()
    parser.feed(markup.replace("\\n", " "))  # WooCommerce writes a line break as those two characters.
    parser.close()
    return " ".join("".join(parser.pieces).split())


class _VisibleText(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._is_hidden = False

    def handle_starttag(self, tag: str, attrs: Any) -> None:
        self.handle_endtag(tag)
        self._is_hidden = tag in ("script", "style")

    def handle_endtag(self, tag: str) -> None:
        self._is_hidden = False
        self.pieces.append("" if tag in _INLINE_TAGS else " ")

    def handle_data(self, data: str) -> None:
        self.pieces.append("" if self._is_hidden else data)
