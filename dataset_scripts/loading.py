"""Annotations as `datasets` rows: `load_captions`, the builders for MS COCO and TGIF, and bare sentences."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import datasets
import pyarrow
import xxhash
from datasets import Dataset, DatasetDict, DatasetInfo, Features, List, Value

from caption_common.options import no_such_setting, options_of
from dataset_scripts.cache import caching_in, given_cache_dir
from dataset_scripts.readers.annotations import read_source
from dataset_scripts.readers.coco import KarpathyJson, OfficialCoco
from dataset_scripts.readers.columns import caption_columns, files_in
from dataset_scripts.readers.format import AnnotationFile
from dataset_scripts.readers.items import Annotations, Credit, Item, PathName, ReadOptions
from dataset_scripts.readers.registry import format_of
from dataset_scripts.readers.rows import AnyTable
from dataset_scripts.readers.token_files import TgifTable
from dataset_scripts.schema import with_column
from dataset_scripts.tables.arrow import read_dataset
from dataset_scripts.tables.names import is_caption_column, is_input_column
from dataset_scripts.tables.reading import from_json, read_table
from dataset_scripts.tables.table import Table, captions_in, checked_caption
from dataset_scripts.tables.text_files import is_json

_RECORDS = ("context", "attributes")  # Each holds a text under the name of each of its columns.

Splits: TypeAlias = str | datasets.NamedSplit | list[str] | None

_SENTENCES = "sentences"


def load_captions(source: Any, *, split: Splits = None, cache_dir: PathName | None = None, **options: Any) -> Any:
    """Loads a folder, an annotation file, a Hub data set id, or a `Dataset` or `DatasetDict`; or joins a list.

    The splits are those of `train`, `validation` and `test` that have rows. A row is one picture or clip: `id`,
    `file` (an absolute path) and `captions`, and where the data has them `objects`, `group`, `context`,
    `model_captions`, which a model wrote, and `attributes`, which are the table's other cells that captions name.

    With stored features, `file` says where they are.

    Args:
        split: As in `datasets`, such as "train[:32]" or "train+validation". The result is then one `Dataset`, and
            not a `DatasetDict`.
        cache_dir: Takes downloads, and pictures that come inside another file.
        options: The flags with which the commands read data, such as `media` and `caption_column`.

    Example:
        >>> load_captions("shop", caption_column="title")["train"][0]
        {'id': 'jeans.jpg', 'file': '/data/shop/images/jeans.jpg', 'captions': ['a pair of blue jeans']}
    """
    with caching_in(cache_dir):
        return part_of(to_datasets(read_source(source, read_options(options), for_training=True)), split)


def read_options(keywords: dict[str, Any]) -> ReadOptions:
    if keywords.get("streaming"):
        raise ValueError("load_captions reads only the annotations, and no picture, so it needs no streaming=True.")
    keywords = {name: value for name, value in keywords.items() if name != "streaming"}
    if unknown := keywords.keys() - options_of(ReadOptions).keys():
        raise ValueError(no_such_setting(min(unknown), options_of(ReadOptions)))
    return ReadOptions(**keywords)


def part_of(data: DatasetDict, split: Splits) -> Any:
    if split is None:
        return data
    if isinstance(split, list | tuple):
        return [part_of(data, one) for one in split]
    spec = "+".join(data) if str(split) == "all" else str(split)
    parts = datasets.ReadInstruction.from_spec(spec).to_absolute({name: len(rows) for name, rows in data.items()})
    chosen = [data[part.splitname].select(range(part.from_, part.to)) for part in parts]
    return chosen[0] if len(chosen) == 1 else datasets.concatenate_datasets(chosen, info=chosen[0].info)


def as_rows(dataset: Any) -> Any:
    """Gives any `Dataset` of pictures or file names the columns `id`, `file` and `captions`, and keeps its own."""
    if not isinstance(dataset, Dataset) or {"id", "file", "captions"} <= set(dataset.column_names):
        return dataset
    files = [str(Path(file).absolute()) for file in files_in(read_dataset(dataset, "the data set"))]
    if "id" not in dataset.column_names:
        dataset = with_column(dataset, "id", list(map(str, range(len(files)))))
    if "captions" not in dataset.column_names:
        dataset = with_column(dataset, "captions", [[]] * len(files), List(Value("string")))
    return with_column(dataset, "file", files, Value("string"))


def to_datasets(annotations: Annotations) -> DatasetDict:
    features, credit = _features(annotations), annotations.credit
    info = DatasetInfo(
        features=features,
        dataset_name=credit.name or None,
        citation=credit.citation,
        license=credit.license,
        homepage=credit.homepage,
    )
    splits = {}
    for split, items in annotations.splits.items():
        table = _arrow_table(items, features)
        splits[split] = Dataset(
            table, info=info.copy(), split=datasets.NamedSplit(split), fingerprint=_fingerprint(table)
        )
    return DatasetDict(splits)


def _features(annotations: Annotations) -> Features:
    features: dict[str, Any] = {"id": Value("string"), "file": Value("string"), "captions": List(Value("string"))}
    if annotations.object_names:
        features["objects"] = List(datasets.ClassLabel(names=annotations.object_names))
    if "group" in annotations.columns:
        features["group"] = Value("string")
    for role in _RECORDS:
        if role in annotations.columns:
            features[role] = {name: Value("string") for name in annotations.columns[role]}
    if any(item.model_captions for item in annotations.items):
        features["model_captions"] = List(Value("string"))
    return Features(features)


def _arrow_table(items: list[Item], features: Features) -> pyarrow.Table:
    columns = {column: [getattr(item, column) for item in items] for column in features}
    if "objects" in columns:
        numbers = {name: number for number, name in enumerate(features["objects"].feature.names)}
        columns["objects"] = [names and [numbers[name] for name in names] for names in columns["objects"]]
    for role in columns.keys() & _RECORDS:
        columns[role] = [dict.fromkeys(features[role], "") | (cells or {}) for cells in columns[role]]
    return pyarrow.Table.from_pydict(columns, schema=features.arrow_schema)


def _fingerprint(table: pyarrow.Table) -> str:
    """Of the rows themselves, so that no cache outlives a change to a file, an option or a reader."""
    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return xxhash.xxh3_64_hexdigest(sink.getvalue())


class _CaptionBuilder(datasets.GeneratorBasedBuilder):
    VERSION = datasets.Version("1.0.0")
    FORMATS: ClassVar[tuple[str, ...]]
    NEEDS: ClassVar[str]

    def __init__(self, source: PathName, *, cache_dir: str | None = None, **options: Any) -> None:
        data = self._read(source, options)
        self._tables = {split: rows.data.table for split, rows in data.items()}
        self._described = next(iter(data.values())).info
        # The name of the config keys the cache.
        name = "-".join(f"{split}-{_fingerprint(table)}" for split, table in self._tables.items())
        super().__init__(cache_dir=cache_dir, config_name=name, dataset_name=self._described.dataset_name)

    @classmethod
    def _read(cls, source: PathName, options: dict[str, Any]) -> DatasetDict:
        annotations = read_source(source, read_options(options), for_training=True)
        if annotations.format not in cls.FORMATS:
            raise ValueError(
                f"{source} holds another format ({annotations.format}). Name {cls.NEEDS}, or use load_captions."
            )
        return to_datasets(annotations)

    @classmethod
    def _load(cls, source: PathName, split: Splits, streaming: bool, options: dict[str, Any]) -> Any:
        if not streaming:
            return part_of(cls._read(source, options), split)
        streams = cls(source, cache_dir=given_cache_dir(), **options).as_streaming_dataset()
        if split is None:
            return datasets.IterableDatasetDict(streams)
        if str(split) not in streams:
            raise ValueError(f"With streaming, split is one of {', '.join(streams)}. Its .take(32) gives a part of it.")
        return streams[str(split)]

    def _info(self) -> DatasetInfo:
        return self._described.copy()

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        return [datasets.SplitGenerator(name=split, gen_kwargs={"name": split}) for split in self._tables]

    def _generate_examples(self, name: str) -> Iterator[tuple[Any, dict[str, Any]]]:
        rows = (row for batch in self._tables[name].to_batches(max_chunksize=1000) for row in batch.to_pylist())
        for number, row in enumerate(rows):
            yield datasets.builder.Key(0, number), row


class CocoKarpathyBuilder(_CaptionBuilder):
    """MS COCO, from Karpathy's `dataset_coco.json` or the official annotation files.

    Example:
        >>> CocoKarpathyBuilder("coco").as_streaming_dataset("train")
    """

    FORMATS = (KarpathyJson.name, OfficialCoco.name)
    NEEDS = "dataset_coco.json, a captions_*.json or image_info_*.json file, or their folder"


class TgifBuilder(_CaptionBuilder):
    """TGIF, from its table of links and its split lists.

    Example:
        >>> TgifBuilder("tgif").as_streaming_dataset("train")
    """

    FORMATS = (TgifTable.name,)
    NEEDS = "tgif-v1.0.tsv or its folder"


def load_coco_karpathy(
    source: PathName,
    *,
    split: Splits = None,
    cache_dir: PathName | None = None,
    streaming: bool = False,
    **options: Any,
) -> Any:
    """MS COCO as a `DatasetDict`, or with `streaming` an `IterableDatasetDict`. Options are `load_captions`'s.

    Example:
        >>> load_coco_karpathy("coco", split="test")
    """
    with caching_in(cache_dir):
        return CocoKarpathyBuilder._load(source, split, streaming, options)


def load_tgif(
    source: PathName,
    *,
    split: Splits = None,
    cache_dir: PathName | None = None,
    streaming: bool = False,
    **options: Any,
) -> Any:
    """TGIF as a `DatasetDict`, or with `streaming` an `IterableDatasetDict`. Options are `load_captions`'s.

    Example:
        >>> load_tgif("tgif", split="test")
    """
    with caching_in(cache_dir):
        return TgifBuilder._load(source, split, streaming, options)


def load_texts(source: Any, encoding: str | None = None) -> Dataset:
    """Rows as `load_captions` gives them, whose `file` is of no use. A row's captions describe one picture.

    `source` is a text file with a sentence on each line, a table, a list, or any annotations, of which the training
    split is taken.
    """
    options = ReadOptions(encoding=encoding)
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    rows = _file_rows(AnnotationFile(path, options)) if path and path.is_file() else _object_rows(source)
    if rows is None:
        annotations = read_source(source, options, for_training=False)
        items, credit = annotations.splits.get("train", []), annotations.credit
    else:
        items = [Item(f"sentence {number}", "", row, "train") for number, row in enumerate(rows, start=1)]
        credit = Credit(path.name if path else _SENTENCES)
    if not (items := [item for item in items if item.captions]):
        raise ValueError(f"--texts {path or 'list'} holds no sentences to train on. Give one on each line.")
    return to_datasets(Annotations(_SENTENCES, _SENTENCES, Path(), items, credit=credit))["train"]


def _object_rows(source: Any) -> list[list[str]] | None:
    if isinstance(source, Dataset):
        return _table_rows(read_dataset(source, "--texts"))
    if isinstance(source, Sequence) and not isinstance(source, str):
        return [captions_in(list(row) if isinstance(row, tuple) else row) for row in source]
    return None


def _file_rows(file: AnnotationFile) -> list[list[str]] | None:
    """None for annotations, which name their pictures."""
    if not isinstance(format_of(file), AnyTable):
        return None
    if file.document is not None:
        is_list = isinstance(file.document, list) and not any(isinstance(row, dict) for row in file.document)
        return _object_rows(file.document) if is_list else _table_rows(from_json(str(file.path), file.document))
    lines = [line.strip() for line in file.text().split("\n")] if file.start else []
    header = re.split(r"[,;\t|]", lines[0]) if lines else []
    has_header = any(map(is_caption_column, header))
    if lines and not has_header and not is_json(file.start):
        return [[checked_caption(line)] for line in lines if line]
    if len(header) == 1 and has_header:
        return [[checked_caption(_unquoted(line))] for line in lines[1:] if line]
    return _table_rows(read_table(file.path, file.options.encoding, None, []))


def _unquoted(line: str) -> str:
    """A table of one column quotes the cells that hold commas, but a typed one does not."""
    return line[1:-1].replace('""', '"') if len(line) > 1 and line[0] == line[-1] == '"' else line


def _table_rows(table: Table) -> list[list[str]] | None:
    if any(map(is_input_column, table.columns)):
        return None
    columns = caption_columns(table, table.columns)
    return [[caption for column in columns for caption in captions_in(row.get(column))] for row in table.rows]
