"""`datasets` builders for MS COCO and TGIF."""

from collections.abc import Iterator
from typing import Any, ClassVar

import datasets

from dataset_scripts.cache.location import caching_in, given_cache_dir
from dataset_scripts.loading import Splits, arrow_table, dataset_info, fingerprint, part_of, read_options, to_datasets
from dataset_scripts.readers import coco, tgif
from dataset_scripts.readers.annotations import read_source
from dataset_scripts.readers.items import Annotations, PathName

_BATCH_ROWS = 1000


class _CaptionBuilder(datasets.GeneratorBasedBuilder):
    VERSION = datasets.Version("1.0.0")
    FORMATS: ClassVar[tuple[str, ...]]
    NEEDS: ClassVar[str]

    def __init__(self, source: PathName, *, cache_dir: str | None = None, **options: Any) -> None:
        annotations = self.read(source, options)
        self._tables = {split: arrow_table(annotations, split) for split in annotations.splits}
        self._described = dataset_info(annotations)
        # The name of the config keys the cache.
        name = "-".join([*self._tables, fingerprint(*self._tables.values())])
        super().__init__(cache_dir=cache_dir, config_name=name, dataset_name=self._described.dataset_name)

    @classmethod
    def read(cls, source: PathName, options: dict[str, Any]) -> Annotations:
        annotations = read_source(source, read_options(options), for_training=True)
        if annotations.format not in cls.FORMATS:
            raise ValueError(
                f"{source} holds another format ({annotations.format}). Name {cls.NEEDS}, or use load_captions."
            )
        return annotations

    def _info(self) -> datasets.DatasetInfo:
        return self._described.copy()

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        return [datasets.SplitGenerator(name=split, gen_kwargs={"name": split}) for split in self._tables]

    def _generate_examples(self, name: str) -> Iterator[tuple[Any, dict[str, Any]]]:
        rows = (row for batch in self._tables[name].to_batches(_BATCH_ROWS) for row in batch.to_pylist())
        for number, row in enumerate(rows):
            yield datasets.builder.Key(0, number), row


class CocoKarpathyBuilder(_CaptionBuilder):
    """MS COCO, from Karpathy's `dataset_coco.json` or the official annotation files."""

    FORMATS = (coco.KarpathyJson.name, coco.OfficialCoco.name)
    NEEDS = "dataset_coco.json, a captions_*.json or image_info_*.json file, or their folder"


class TgifBuilder(_CaptionBuilder):
    """TGIF, from its table of links and its split lists."""

    FORMATS = (tgif.TgifTable.name,)
    NEEDS = "tgif-v1.0.tsv or its folder"


def load_coco_karpathy(
    source: PathName,
    *,
    split: Splits = None,
    cache_dir: PathName | None = None,
    streaming: bool = False,
    **options: Any,
) -> Any:
    """MS COCO as a `DatasetDict`, or with `streaming` an `IterableDatasetDict`. Options are `load_captions`'s."""
    return _load(CocoKarpathyBuilder, source, split, cache_dir, streaming, options)


def load_tgif(
    source: PathName,
    *,
    split: Splits = None,
    cache_dir: PathName | None = None,
    streaming: bool = False,
    **options: Any,
) -> Any:
    """TGIF as a `DatasetDict`, or with `streaming` an `IterableDatasetDict`. Options are `load_captions`'s."""
    return _load(TgifBuilder, source, split, cache_dir, streaming, options)


def _load(
    builder: type[_CaptionBuilder],
    source: PathName,
    split: Splits,
    cache_dir: PathName | None,
    streaming: bool,
    options: dict[str, Any],
) -> Any:
    with caching_in(cache_dir):
        if not streaming:
            return part_of(to_datasets(builder.read(source, options)), split)
        streams = builder(source, cache_dir=given_cache_dir(), **options).as_streaming_dataset()
    if split is None:
        return datasets.IterableDatasetDict(streams)
    if str(split) not in streams:
        raise ValueError(f"With streaming, split is one of {', '.join(streams)}. Its .take(32) gives a part of it.")
    return streams[str(split)]
