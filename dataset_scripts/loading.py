"""Items as `datasets` rows."""

from pathlib import Path
from typing import Any, TypeAlias

import pyarrow
import xxhash
from datasets import (
    ClassLabel,
    Dataset,
    DatasetDict,
    DatasetInfo,
    Features,
    List,
    NamedSplit,
    ReadInstruction,
    Value,
    concatenate_datasets,
)

from caption_common.options import no_such_setting, options_of
from dataset_scripts.cache.location import caching_in
from dataset_scripts.readers.annotations import read_source
from dataset_scripts.readers.columns import files_in
from dataset_scripts.readers.items import Annotations, PathName, ReadOptions
from dataset_scripts.selection import with_column
from dataset_scripts.tables.arrow import read_dataset

_RECORDS = ("context", "attributes")  # Each holds a text under the name of each of its columns.

Splits: TypeAlias = str | NamedSplit | list[str] | None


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
    parts = ReadInstruction.from_spec(spec).to_absolute({name: len(rows) for name, rows in data.items()})
    chosen = [data[part.splitname].select(range(part.from_, part.to)) for part in parts]
    return chosen[0] if len(chosen) == 1 else concatenate_datasets(chosen, info=chosen[0].info)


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
    splits = {}
    for split in annotations.splits:
        info, table = dataset_info(annotations), arrow_table(annotations, split)
        splits[split] = Dataset(table, info=info, split=NamedSplit(split), fingerprint=fingerprint(table))
    return DatasetDict(splits)


def dataset_info(annotations: Annotations) -> DatasetInfo:
    credit = annotations.credit
    return DatasetInfo(
        features=_features(annotations),
        dataset_name=credit.name or None,
        citation=credit.citation,
        license=credit.license,
        homepage=credit.homepage,
    )


def _features(annotations: Annotations) -> Features:
    features: dict[str, Any] = {"id": Value("string"), "file": Value("string"), "captions": List(Value("string"))}
    if annotations.object_names:
        features["objects"] = List(ClassLabel(names=annotations.object_names))
    if "group" in annotations.columns:
        features["group"] = Value("string")
    for role in _RECORDS:
        if role in annotations.columns:
            features[role] = {name: Value("string") for name in annotations.columns[role]}
    if any(item.model_captions for items in annotations.splits.values() for item in items):
        features["model_captions"] = List(Value("string"))
    return Features(features)


def arrow_table(annotations: Annotations, split: str) -> pyarrow.Table:
    items, features = annotations.splits[split], _features(annotations)
    columns = {column: [getattr(item, column) for item in items] for column in features}
    if "objects" in columns:
        numbers = {name: number for number, name in enumerate(annotations.object_names)}
        columns["objects"] = [names and [numbers[name] for name in names] for names in columns["objects"]]
    for role in columns.keys() & _RECORDS:
        columns[role] = [dict.fromkeys(features[role], "") | (cells or {}) for cells in columns[role]]
    return pyarrow.Table.from_pydict(columns, schema=features.arrow_schema)


def fingerprint(*tables: pyarrow.Table) -> str:
    """Of the rows themselves, so that no cache outlives a change to a file, an option or a reader."""
    digest = xxhash.xxh3_64()
    for table in tables:
        sink = pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        digest.update(sink.getvalue())
    return digest.hexdigest()
