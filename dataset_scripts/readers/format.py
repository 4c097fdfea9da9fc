"""What a format of annotations must define, the file that it is shown, and the credits of well-known data sets."""

import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from dataset_scripts.readers.items import Annotations, Credit, Item, ReadOptions
from dataset_scripts.tables.names import SPLITS
from dataset_scripts.tables.reading import binary_format, from_json, read_table
from dataset_scripts.tables.table import Table, errors_at, split_in
from dataset_scripts.tables.text_files import is_json, is_json_lines, parse_json, read_start, read_text

_COCO = (
    "Lin et al., Microsoft COCO: Common Objects in Context, ECCV 2014. "
    "Chen et al., Microsoft COCO Captions: Data Collection and Evaluation Server, 2015."
)
COCO = Credit("MS COCO", _COCO, "Annotations: CC BY 4.0. Photos: their owners' terms.", "https://cocodataset.org")
TGIF = Credit(
    "TGIF",
    "Li et al., TGIF: A New Dataset and Benchmark on Animated GIF Description, CVPR 2016.",
    "For non-commercial research.",
    "https://github.com/raingo/TGIF-Release",
)
MSR_VTT = Credit(
    "MSR-VTT",
    "Xu, Mei, Yao and Rui, MSR-VTT: A Large Video Description Dataset for Bridging Video and Language, CVPR 2016.",
)
KARPATHY_SPLIT = (
    "Split: Karpathy and Fei-Fei, Deep Visual-Semantic Alignments for Generating Image Descriptions, CVPR 2015."
)
_BY_NAME = {
    "flickr8k": Credit(
        "Flickr8k",
        "Hodosh, Young and Hockenmaier, Framing Image Description as a Ranking Task: Data, Models and Evaluation "
        "Metrics, JAIR 2013.",
    ),
    "flickr30k": Credit(
        "Flickr30k",
        "Young, Lai, Hodosh and Hockenmaier, From Image Descriptions to Visual Denotations, TACL 2014.",
    ),
    "msvd": Credit("MSVD", "Chen and Dolan, Collecting Highly Parallel Data for Paraphrase Evaluation, ACL 2011."),
    "ucm": Credit(
        "UCM captions",
        "Qu, Li, Tao and Lu, Deep Semantic Understanding of High Resolution Remote Sensing Image, CITS 2016. "
        "Pictures: Yang and Newsam, 2010, from USGS imagery.",
    ),
}
# The numbers of inputs in the published validation and test splits.
_OFFICIAL_SIZES = {
    "MS COCO": (5000, 40504, 40670, 40775),
    "Flickr8k": (1000,),
    "Flickr30k": (1000, 1014),
    "UCM captions": (210,),
    "MSR-VTT": (497, 2990),
    "MSVD": (100, 670),
    "TGIF": (10708, 11360),
}


class AnnotationFile:
    """Reads no more of a file than the formats ask for, and that only once."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self.options = path, options

    @cached_property
    def start(self) -> str:
        """The first few thousand characters; empty for Parquet, workbooks and tar."""
        return "" if binary_format(self.path) else read_start(self.path, self.options.encoding)

    def text(self) -> str:
        return read_text(self.path, self.options.encoding)

    @cached_property
    def document(self) -> Any:
        """The content of a JSON file; None for any other, and for JSON Lines."""
        if not is_json(self.start) or is_json_lines(self.start):
            return None
        text = self.text()
        if is_json_lines(text):  # Its first line is longer than the start.
            return None
        return parse_json(text, self.path, slim=without_bulk)

    @cached_property
    def table(self) -> Table:
        if self.document is None:
            return read_table(self.path, self.options.encoding, self.options.sheet, self.options.named_columns)
        return from_json(str(self.path), self.document)


class Format:
    """A subclass has a `name`, and defines `recognises` and `items`. `register_format` puts it to use.

    Example:
        >>> class ArrowLines(Format):
        ...     name = "arrow lines"
        ...
        ...     def recognises(self, file):
        ...         return " => " in file.start
        ...
        ...     def items(self, file):
        ...         for line in file.text().splitlines():
        ...             name, _, caption = line.partition(" => ")
        ...             yield Item(id=name, file=name, captions=[caption])
    """

    name: str
    suffixes: tuple[str, ...] = ()  # To look for in a folder, beside those of tables.
    outranks_tables = True  # Whether, in a folder, its files are read in place of any tables beside them.
    is_whole_set = False  # Whether the files that `find` gives always make one data set.

    def recognises(self, file: AnnotationFile) -> bool:
        raise NotImplementedError

    def items(self, file: AnnotationFile) -> Iterable[Item]:
        raise NotImplementedError

    def read(self, file: AnnotationFile) -> Annotations:
        items = list(self.items(file))
        with errors_at(file.path):
            for item in items:
                if item.split not in (None, *SPLITS):
                    item.split = split_in(item.split)
        return Annotations(str(file.path), self.name, file.path.parent, items, credit=self.credit(file))

    def credit(self, file: AnnotationFile) -> Credit:
        """Of the data set that the file says it is from."""
        return Credit()

    def find(self, folder: Path, files: list[AnnotationFile]) -> list[AnnotationFile]:
        """Those of a folder's files that are a data set in this format."""
        return [file for file in files if self.outranks_tables and self.recognises(file)]


def without_bulk(record: dict) -> dict:
    """Outlines and token lists are most of these files, and would take gigabytes as Python objects."""
    if "category_id" in record and "segmentation" in record:
        return {key: record[key] for key in ("image_id", "category_id", "caption") if key in record}
    if "raw" in record and "tokens" in record and "sentid" in record:
        return {"raw": record["raw"]}
    return record


def is_official_split(name: str | None, inputs: int) -> bool:
    """Whether so many inputs of the data set with this name are a whole split on which others publish scores."""
    return inputs in _OFFICIAL_SIZES.get(name or "", ())


def credit_for(*names: str) -> Credit:
    """Only an exact name counts: `flickr8k-cn` has other authors."""
    known = (_BY_NAME.get(re.sub(r"[\W_]|(text|token\.txt|images)$", "", name.lower())) for name in names)
    return next(filter(None, known), Credit())
