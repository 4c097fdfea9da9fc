"""The columns that loaded rows may have beside `id` and `captions`.

- `model_captions` holds what a model wrote, so that nothing takes it for a reference.
- `context` holds known facts, which a model reads. `attributes` holds the values that captions usually name, such as
  a colour, which a model is only checked against. Each has a text under each fact's name.
- `file` is a path, or says where stored features are, so that they are read only when a batch needs them.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from caption_metrics.facts import Facts
from dataset_scripts.tables.table import cell_text

MODEL_CAPTIONS = "model_captions"

ATTRIBUTES = "attributes"
_LONGEST_VALUE = 200  # characters

_SHARED, _OWN = "features://", "array://"


def with_column(dataset: Any, name: str, values: list, feature: object = None) -> Any:
    """The data set with one column added or replaced."""
    from datasets import Dataset

    feature = feature or dataset.features.get(name)
    others = dataset.remove_columns(name) if name in dataset.column_names else dataset
    # A plain copy of the rows: `add_column` would write a selection of rows to the cache first.
    return Dataset(others.with_format("arrow")[:], others.info, others.split).add_column(name, values, feature=feature)


def model_captions(rows: Any) -> list[list[str]]:
    texts = rows[MODEL_CAPTIONS][:] if MODEL_CAPTIONS in rows.column_names else [None] * len(rows)
    return [captions or [] for captions in texts]


def all_captions(rows: Any) -> list[list[str]]:
    return [(texts or []) + more for texts, more in zip(rows["captions"][:], model_captions(rows), strict=True)]


def without_model_captions(rows: Any) -> Any:
    return rows.remove_columns(MODEL_CAPTIONS) if MODEL_CAPTIONS in getattr(rows, "column_names", ()) else rows


def as_targets(rows: Any) -> Any:
    """The rows as XE reads them, with both kinds in `captions`. A model's captions have no supertags."""
    if MODEL_CAPTIONS not in rows.column_names:
        return rows
    from modeling_captioning.words import split_words

    if "tags" in rows.column_names:
        pairs = zip(rows["tags"][:], model_captions(rows), strict=True)
        rows = with_column(
            rows, "tags", [tags + [[""] * len(split_words(text)) for text in more] for tags, more in pairs]
        )
    return with_column(rows, "captions", all_captions(rows)).remove_columns(MODEL_CAPTIONS)


def with_more_rows(train: Any, inputs: Any, by_model: Sequence[Sequence[str]]) -> Any:
    """`train`, and after it the rows of `inputs`, which have only a model's captions."""
    from datasets import Dataset, Features, List, Value

    features = Features({**train.features, MODEL_CAPTIONS: List(Value("string"))})
    added = {"id": inputs["id"][:], "file": inputs["file"][:], MODEL_CAPTIONS: list(by_model)}
    added |= {"captions": [[]] * len(inputs), "tags": [[]] * len(inputs), "group": added["id"]}
    if "context" in features:
        blank = [dict.fromkeys(features["context"], "")] * len(inputs)
        added["context"] = inputs["context"][:] if "context" in inputs.column_names else blank
    earlier = train.to_dict() | {MODEL_CAPTIONS: model_captions(train)}
    columns = {name: earlier[name] + added.get(name, [None] * len(inputs)) for name in features}
    info = train.info.copy()
    info.features = features
    return Dataset.from_dict(columns, features, info, train.split)


def context_columns(data: Any) -> list[str]:
    """Of one split, or of several."""
    splits = data.values() if isinstance(data, Mapping) else [data]
    features = (getattr(rows, "features", {}).get("context") for rows in splits)
    return list(next((names for names in features if isinstance(names, dict)), ()))


def cells_of(row: Mapping[str, Any], columns: Iterable[str]) -> dict[str, str]:
    """The cells of a table's row that could be facts. The fields of a nested record count as columns."""
    cells: dict[str, str] = {}
    for column in columns:
        cell = row.get(column)
        if isinstance(cell, (int, float)):
            cell = cell_text(cell)
        if isinstance(cell, str) and 0 < len(cell) <= _LONGEST_VALUE:
            cells[column] = cell
        elif isinstance(cell, dict):
            cells |= cells_of(cell, cell)
    return cells


def by_column(rows: Sequence[Mapping[str, Any] | None], names: Iterable[str]) -> dict[str, list[str]]:
    return {name: [(row or {}).get(name) or "" for row in rows] for name in names}


def attribute_names(rows: Any) -> list[str]:
    fields = getattr(rows, "features", {}).get(ATTRIBUTES)
    if not isinstance(fields, dict):
        return []
    return [name for name, field in fields.items() if getattr(field, "dtype", None) == "string"]


def without_attributes(rows: Any) -> Any:
    return rows.remove_columns(ATTRIBUTES) if ATTRIBUTES in rows.column_names else rows


def facts_of(rows: Any, *other_splits: Any) -> Facts:
    """Of a data set's rows. A model that learnt from `other_splits` may write their values too."""
    if not (names := attribute_names(rows)):
        return Facts({})
    others = [cells for split in other_splits if attribute_names(split) for cells in split[ATTRIBUTES][:]]
    return Facts(by_column(rows[ATTRIBUTES][:], names), rows["captions"][:], by_column(others, names))


class Locator(NamedTuple):
    """`features://ID@PATH` is the entry ID of a file with many. `array://ID@PATH` is a file with that input alone."""

    id: str
    path: Path
    is_own_file: bool = False

    def __str__(self) -> str:
        return f"{_OWN if self.is_own_file else _SHARED}{quote(self.id, errors='surrogatepass')}@{self.path}"


def is_locator(file: str) -> bool:
    return file.startswith((_SHARED, _OWN))


def parse_locator(file: str) -> Locator:
    name, _, path = file.partition("://")[2].partition("@")
    return Locator(unquote(name, errors="surrogatepass"), Path(path), file.startswith(_OWN))


def has_stored_features(data: Any) -> bool:
    """Of a `Dataset` or `DatasetDict` from `load_captions`."""
    splits = data.values() if isinstance(data, dict) else [data]
    return any(is_locator(rows[0]["file"]) for rows in splits if len(rows))
