"""Items as `datasets` rows."""

from typing import Any

import pyarrow
import xxhash
from datasets import ClassLabel, Dataset, DatasetDict, DatasetInfo, Features, List, NamedSplit, Value

from dataset_scripts.readers.annotations import read_source
from dataset_scripts.readers.items import Annotations, ReadOptions

_RECORDS = ("context", "attributes")  # Each holds a text under the name of each of its columns.


def load_captions(source: Any, **options: Any) -> DatasetDict:
    """Loads a folder, an annotation file, a Hub data set id, or a `Dataset` or `DatasetDict`; or joins a list.

    The splits are those of `train`, `validation` and `test` that have rows. A row is one picture or clip: `id`,
    `file` (an absolute path) and `captions`, and where the data has them `objects`, `group`, `context`,
    `model_captions`, which a model wrote, and `attributes`, which are the table's other cells that captions name.

    With stored features, `file` says where they are.

    The options are the flags with which the commands read data, such as `media` and `caption_column`.
    """
    return to_datasets(read_source(source, ReadOptions(**options), for_training=True))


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
