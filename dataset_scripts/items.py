"""What every reader returns, and the options that steer them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

MAX_CAPTION_CHARACTERS = 10_000

PathName = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The keyword arguments of `load_captions`; docs/data.md describes them."""

    media: PathName | None = None
    file_column: str | None = None
    caption_column: str | Sequence[str] | None = None
    split_column: str | None = None
    group_column: str | None = None
    objects_column: str | None = None
    instances: PathName | Sequence[PathName] | None = None
    coco_year: int | None = None
    encoding: str | None = None
    sheet: str | None = None
    data_config: str | None = None

    @property
    def caption_columns(self) -> list[str]:
        return [self.caption_column] if isinstance(self.caption_column, str) else list(self.caption_column or ())

    @property
    def named_columns(self) -> list[str]:
        names = [self.file_column, *self.caption_columns, self.split_column, self.group_column, self.objects_column]
        return [name for name in names if name and name != "none"]


@dataclass(slots=True)
class Item:
    """One picture or clip. Readers give `file` as written; `read_annotations` makes it an absolute path."""

    id: str
    file: str
    captions: list[str]
    split: str | None = None
    objects: list[str] | None = None
    group: str | None = None


@dataclass(frozen=True)
class Credit:
    name: str = ""
    citation: str = ""
    license: str = ""
    homepage: str = ""


@dataclass
class Part:
    """The items of one annotation file, whose media is looked for from `folder`."""

    source: str
    format: str
    folder: Path
    items: list[Item]
    columns: dict[str, list[str]] = field(default_factory=dict)
    object_names: list[str] = field(default_factory=list)
    credit: Credit = Credit()


@dataclass
class Annotations:
    """The items of each split that has any, and what was detected: `columns` lists the columns read for each role."""

    splits: dict[str, list[Item]]
    format: str
    sources: list[str]
    columns: dict[str, list[str]]
    object_names: list[str]
    credit: Credit


def checked_caption(caption: str) -> str:
    """Raises an error without a place; the reader adds it."""
    if len(caption) > MAX_CAPTION_CHARACTERS:
        raise ValueError(
            f"a caption of {len(caption):,} characters is over the limit of {MAX_CAPTION_CHARACTERS:,}; shorten it"
        )
    return checked_text(caption)


def checked_text(text: str) -> str:
    if not text.isascii():
        try:
            text.encode("utf-8")
        except UnicodeEncodeError:
            raise ValueError(f"{text!r:.80} holds a broken Unicode character; remove it") from None
    return text
