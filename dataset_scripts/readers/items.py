"""What every reader returns, and the options that steer them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from caption_common.options import option, take

PathName = str | os.PathLike[str]


_option = partial(option, None, group="reading the data (all detected unless given)")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The keyword arguments of `load_captions`; docs/data.md describes them."""

    media: PathName | None = _option("where the pictures or clips are (default: beside the annotations)", "FOLDER")
    features: tuple[str, ...] | PathName | None = _option(
        "stored features in place of media: a folder, .npz, HDF5 or TSV; repeatable", "PATH", action="append"
    )
    file_column: str | None = _option("the column of file names, ids, embedded media or features", "NAME")
    caption_column: tuple[str, ...] | str | None = _option(
        "the column of captions; repeatable", "NAME", action="append"
    )
    context_column: tuple[str, ...] | str | None = _option(
        "a column of known facts for the model to read (default: those that it was trained with); repeatable",
        "NAME",
        action="append",
    )
    split_column: str | None = _option("the column of splits, or 'none' to ignore it", "NAME")
    group_column: str | None = _option("items that share a value here are held out together (default: none)", "NAME")
    objects_column: str | None = _option("the column of object labels, or 'none' to ignore it", "NAME")
    class_folders: bool | None = _option("take the name of each picture's folder for its label")
    instances: tuple[str, ...] | PathName | None = _option(
        "COCO instances, or 'none'; repeatable", "PATH", action="append"
    )
    coco_year: int | None = _option("the official COCO release to read, if a folder holds several", "YEAR")
    encoding: str | None = _option("the encoding of text files, such as cp1251", "NAME")
    text_files: Literal["lines", "whole"] | None = _option("a picture's text file: a caption on each line, or one")
    caption_extension: str | None = _option("which of a picture's text files to read, such as .caption", "EXT")
    chat_turns: Literal["first", "all"] | None = _option("which answers are captions, where a chat has several")
    sheet: str | None = _option("the sheet of a workbook", "NAME")
    data_config: str | None = _option("the subset of a Hub data set, or the language to read from a table", "NAME")

    def __post_init__(self) -> None:
        take({"text_files": self.text_files, "chat_turns": self.chat_turns}, ReadOptions)

    @property
    def feature_paths(self) -> list[PathName]:
        return [self.features] if isinstance(self.features, str | os.PathLike) else list(self.features or ())

    @property
    def caption_columns(self) -> list[str]:
        return [self.caption_column] if isinstance(self.caption_column, str) else list(self.caption_column or ())

    @property
    def context_columns(self) -> list[str]:
        return [self.context_column] if isinstance(self.context_column, str) else list(self.context_column or ())

    @property
    def named_columns(self) -> list[str]:
        names = [self.file_column, *self.caption_columns, self.split_column, self.group_column, self.objects_column]
        return [name for name in names if name and name != "none"] + self.context_columns


@dataclass(slots=True)
class Item:
    """One picture or clip. Readers give `file` as written; `read_annotations` makes it an absolute path."""

    id: str
    file: str
    captions: list[str]
    split: str | None = None
    objects: list[str] | None = None
    group: str | None = None
    views: list[str] | None = None  # All the files of an input that has several. `file` is the first.
    model_captions: Sequence[str] = ()  # Written by a model. XE learns from them, and they are never references.
    withdrawn: Sequence[str] = ()  # Captions that other sources give this input, and that a reviewer took back.
    context: dict[str, str] | None = None  # Known facts, by name.
    attributes: dict[str, str] | None = None  # Its row's other cells. Reading keeps those that captions usually name.


def attributes_of_both(first: Item, second: Item) -> dict[str, str] | None:
    """Of two rows for one picture. The first wins where they differ."""
    return (second.attributes or {}) | (first.attributes or {}) or None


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
    subset: str | None = None  # Of a data set on the Hub.
    first_rows: Sequence[dict[str, Any]] = ()  # Of a table.


@dataclass
class Annotations:
    """The items of each split that has any, and what was detected: `columns` lists the columns read for each role."""

    splits: dict[str, list[Item]]
    format: str
    sources: list[str]
    columns: dict[str, list[str]]
    object_names: list[str]
    credit: Credit
    options_used: set[str] = field(default_factory=set)  # Of those that only some formats have a use for.
