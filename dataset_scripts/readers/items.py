"""What every reader returns, and the options that steer them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from caption_common.options import option, take
from dataset_scripts.tables.names import SPLITS, absolute_path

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
    def media_folder(self) -> Path | None:
        return absolute_path(self.media) if self.media else None

    @property
    def caption_columns(self) -> list[str]:
        return repeated(self.caption_column)

    @property
    def context_columns(self) -> list[str]:
        return repeated(self.context_column)

    @property
    def named_columns(self) -> list[str]:
        names = [self.file_column, *self.caption_columns, self.split_column, self.group_column, self.objects_column]
        return [name for name in names if name and name != "none"] + self.context_columns


def repeated(value: Any) -> list[Any]:
    """The values of an option that may be given once, several times or not at all."""
    if isinstance(value, str | os.PathLike):
        return [value]
    return list(value or ())


@dataclass(slots=True)
class Item:
    """One picture or clip. A format gives `file` as written, and loading makes it an absolute path.

    Example:
        >>> Item(id="7", file="images/7.jpg", captions=["A dog runs."], split="test")
    """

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

    def absorb(self, other: "Item") -> None:
        """Takes in another listing of the same input. Where they differ, this one wins."""
        self.captions += other.captions
        self.model_captions = [*self.model_captions, *other.model_captions]
        self.withdrawn = [*self.withdrawn, *other.withdrawn]
        self.split = self.split or other.split
        self.group = self.group or other.group
        self.context = self.context or other.context
        if self.objects is None:
            self.objects = other.objects
        if other.attributes:
            self.attributes = other.attributes | (self.attributes or {})

    def set_apart(self, is_by_model: Callable[[str], object]) -> int:
        """Moves a model's captions to `model_captions`, and returns how many they are."""
        by_model = list(filter(is_by_model, self.captions))
        if by_model:
            moved = set(by_model)
            self.captions = [caption for caption in self.captions if caption not in moved]
            self.model_captions = [*self.model_captions, *by_model]
        return len(by_model)


@dataclass(frozen=True)
class Credit:
    name: str = ""
    citation: str = ""
    license: str = ""
    homepage: str = ""


@dataclass
class Annotations:
    """The items of one file, whose media is looked for from `folder`, or of several files together."""

    source: str
    format: str
    folder: Path
    items: list[Item]
    columns: dict[str, list[str]] = field(default_factory=dict)  # Those that were read for each role.
    object_names: list[str] = field(default_factory=list)
    credit: Credit = Credit()
    subset: str | None = None  # Of a data set on the Hub.
    first_rows: Sequence[dict[str, Any]] = ()  # Of a table.
    other_sources: list[str] = field(default_factory=list)

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys([self.source, *self.other_sources]))

    @cached_property
    def splits(self) -> dict[str, list[Item]]:
        """The items of each split that has any, once reading is done."""
        splits = {split: [item for item in self.items if item.split == split] for split in SPLITS}
        return {split: items for split, items in splits.items() if items}
