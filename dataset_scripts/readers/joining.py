"""Joins several sources into one data set, in which each picture has all its captions and one split."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict

from dataset_scripts.cache.file_digests import contents_of
from dataset_scripts.readers.items import Annotations, Credit, Item, attributes_of_both
from dataset_scripts.tables.names import SPLITS


def join(sources: Sequence[Annotations]) -> Annotations:
    """A picture is known by its content, so a copy under another name counts as the same."""
    by_content: dict[str, list[Item]] = defaultdict(list)
    for source in sources:
        items = [item for own in source.splits.values() for item in own]
        keyed = list(zip(_contents(items), items, strict=True))
        # A source's own copies of a picture stay apart, as they would if it were read alone.
        earlier = {key for key, _ in keyed if key in by_content}
        for key, item in keyed:
            if key in earlier:
                _merge(item, by_content[key])
            else:
                by_content[key].append(item)
    items = [item for copies in by_content.values() for item in copies]
    for item in items:
        item.captions = [text for text in item.captions if text not in item.withdrawn]
        item.model_captions = [text for text in item.model_captions if text not in (*item.withdrawn, *item.captions)]
    credits = [asdict(source.credit) for source in sources]
    return Annotations(
        splits={split: own for split in SPLITS if (own := [item for item in items if item.split == split])},
        format=" and ".join(dict.fromkeys(source.format for source in sources)),
        sources=[name for source in sources for name in source.sources],
        columns={role: names for source in reversed(sources) for role, names in source.columns.items()},
        object_names=list(dict.fromkeys(name for source in sources for name in source.object_names)),
        credit=Credit(**{key: "; ".join(dict.fromkeys(c[key] for c in credits if c[key])) for key in credits[0]}),
        options_used={name for source in sources for name in source.options_used},
    )


def _contents(items: list[Item]) -> list[str]:
    digests = contents_of(item.file for item in items)
    return [digests.get(item.file, item.file) for item in items]


def _merge(item: Item, copies: list[Item]) -> None:
    first = next((copy for copy in copies if copy.file == item.file), copies[0])
    first.captions = first.captions + [text for text in item.captions if text not in first.captions]
    first.model_captions = list(dict.fromkeys([*first.model_captions, *item.model_captions]))
    first.withdrawn = [*first.withdrawn, *item.withdrawn]
    first.objects = item.objects if first.objects is None else first.objects
    first.group, first.context = first.group or item.group, first.context or item.context
    first.attributes = attributes_of_both(first, item)
    # What any source holds out stays out of training.
    split = max((str(one.split) for one in (item, *copies)), key=SPLITS.index)
    for copy in copies:
        copy.split = split
