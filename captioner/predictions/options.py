"""The options of `captioner caption`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from caption_common.options import flag, option
from captioner.predictions.pipelines import CONFIDENCE_HELP, ModelOptions

_TABLE_ONLY = ("media", "file_column", "caption_column", "context_column", "encoding", "sheet")
_NOT_FOR_TABLES = (
    *("features", "frames", "no_subfolders", "num_captions", "confidence"),
    *("sidecar", "xmp", "explain", "context"),
)
_writing = partial(option, group="where captions go (default: stdout)")
_table = partial(option, None, group="filling in a table")


def _facts(given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return dict(given)
    name, equals, value = str(given).partition("=")
    if not equals:
        raise ValueError("NAME=VALUE")
    return {name: value}


@dataclass(kw_only=True)
class CaptionOptions(ModelOptions):
    features: tuple[str, ...] = option(
        (), "stored features to caption, all or those whose ids are given; repeatable", "PATH", action="append"
    )
    frames: bool = option(False, "read each folder as the frames of one clip")
    no_subfolders: bool = option(False, "take only the files directly in a folder")
    context: tuple[Any, ...] = option(
        (),
        "a fact about all the files, for a model that needs it; repeatable",
        "NAME=VALUE",
        action="append",
        read=_facts,
    )
    num_captions: int | None = option(None, "give the N best captions, with their scores", "N", least=1)
    confidence: bool = option(False, CONFIDENCE_HELP)
    prefix: str = option("", "text to open each caption with, such as a trigger word", "TEXT")
    suffix: str = option("", "text to end each caption with", "TEXT")

    json: bool = _writing(False, "print a JSON object for each file")
    output: Path | None = _writing(None, "write a .jsonl, .json or .csv file; with --data, the filled table", "FILE")
    sidecar: bool = _writing(False, "write a .txt beside each file")
    caption_extension: str | None = _writing(None, "for --sidecar, in place of .txt; other kinds are left alone", "EXT")
    xmp: bool = _writing(False, "describe each picture that has no description, in an XMP sidecar")
    adobe_names: bool = _writing(False, "for --xmp, name a new sidecar photo.xmp, and not photo.jpg.xmp")
    explain: Path | None = _writing(None, "draw each input's likely words, or where MLAIC looked", "DIR")
    resume: bool = _writing(False, "keep what is written, and caption the rest with the same model")
    overwrite: bool = _writing(False, "replace what is written")

    data: Path | None = _table("a CSV or XLSX table, which --output gets with its empty captions filled in", "FILE")
    media: Path | None = _table("where its pictures are (default: beside it)", "FOLDER")
    file_column: str | None = _table("its column of file names or links (default: detected)", "NAME")
    caption_column: str | None = _table("the column to fill in (default: detected)", "NAME")
    context_column: tuple[str, ...] | None = _table(
        "a column of facts (default: those that the model was trained with); repeatable", "NAME", action="append"
    )
    encoding: str | None = _table("such as cp1251 (default: detected)", "NAME")
    sheet: str | None = _table("the sheet of a workbook", "NAME")

    is_shared: bool = False  # Between the processes of a launcher.

    def __post_init__(self) -> None:
        if self.num_captions and self.num_beams and self.num_captions > self.num_beams:
            raise ValueError(f"--num-captions is {self.num_captions}, over --num-beams; raise that or leave it out")
        if self.resume and not (self.output or self.sidecar or self.xmp or self.explain):
            raise ValueError("--resume has nothing to continue; add --output or --sidecar")
        if self.resume and self.overwrite:
            raise ValueError("--resume keeps what --overwrite replaces; give one of them")
        needs = {"caption_extension": "sidecar", "adobe_names": "xmp", **dict.fromkeys(_TABLE_ONLY, "data")}
        for name, needed in needs.items():
            if getattr(self, name) not in (None, False) and not getattr(self, needed):
                raise ValueError(f"{flag(name)} is for {flag(needed)}; add that, or leave it out")
        if self.data and not self.output:
            raise ValueError("--data fills in a table; name the new one with --output")
        if self.data and (unused := [name for name in _NOT_FOR_TABLES if getattr(self, name)]):
            raise ValueError(f"{flag(unused[0])} does not go with --data, which fills in one column; leave it out")

    def facts(self) -> dict[str, Any]:
        return {name: value for given in self.context for name, value in given.items()}

    def table_options(self) -> dict[str, Any]:
        return {name: value for name in _TABLE_ONLY if (value := getattr(self, name)) is not None}
