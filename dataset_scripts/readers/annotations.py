"""Reads any source, or several, into items, with no need for the media or for torch."""

import gc
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from caption_common.messages import printable_errors
from caption_common.options import flag
from caption_metrics.facts import fact_columns
from dataset_scripts.cache import contents_of
from dataset_scripts.readers.caption_log import CaptionLog, read_beside
from dataset_scripts.readers.coco import add_instances
from dataset_scripts.readers.folders import NoAnnotationsError, read_folder
from dataset_scripts.readers.format import AnnotationFile
from dataset_scripts.readers.hub import is_hub_id, read_datasets, read_hub, read_saved
from dataset_scripts.readers.items import Annotations, Credit, Item, ReadOptions, repeated
from dataset_scripts.readers.media_search import locate_media, readable_name, real_paths, storable_path
from dataset_scripts.readers.registry import read_file
from dataset_scripts.readers.sidecars import SIDECARS, pictures_in
from dataset_scripts.tables.names import (
    SPLITS,
    absolute_path,
    folded,
    has_media_suffix,
    is_link,
    some,
    split_among,
    without_media_suffix,
)
from dataset_scripts.tables.table import checked_text, is_spreadsheet_error

logger = logging.getLogger(__name__)

BARE_FOLDER = "folder of media"
_WORKBOOK = re.compile(r", sheet ['\"]|\.(xls.?|ods)$", re.IGNORECASE)
_WITH_TEXT_FILES = re.compile(f"{SIDECARS}|WebDataset|img2dataset")

# Options that only some formats have a use for: what each is for, and whether the data is that.
_USES: dict[str, tuple[str, Callable[[Annotations], object]]] = {
    "data_config": (
        "a Hub data set with subsets, or a table with a language column",
        lambda read: read.subset or "language" in read.columns,
    ),
    "context_column": ("a table", lambda read: "context" in read.columns),
    "sheet": ("a workbook", lambda read: any(map(_WORKBOOK.search, read.sources))),
    "chat_turns": ("chats", lambda read: "chat in " in read.format),
    "text_files": ("a text file for each picture", lambda read: _WITH_TEXT_FILES.search(read.format)),
    "caption_extension": ("a folder with a text file beside each picture", lambda read: SIDECARS in read.format),
    "coco_year": ("an official COCO release", lambda read: "COCO" in read.format),
}


def read_annotations(source: Any, **options: Any) -> Annotations:
    """Takes what `load_captions` takes. Instances files are read only if named."""
    return read_source(source, ReadOptions(**options), for_training=False)


def read_for_model(source: Any, options: dict, with_objects: bool = False, may_be_bare: bool = False) -> Annotations:
    """COCO's object labels are slow to read, and only MLAIC has a use for them."""
    options = options if with_objects else {"instances": ["none"], **options}
    return read_source(source, ReadOptions(**options), for_training=True, may_be_bare=may_be_bare)


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Reading makes millions of objects and no cycles. The collector would walk them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@printable_errors()
@_without_cycle_collection()
def read_source(source: Any, options: ReadOptions, *, for_training: bool, may_be_bare: bool = False) -> Annotations:
    """With `for_training`, two files for one id are an error, and instances files beside the data are read.

    A folder of pictures with no captions is a source if it `may_be_bare`, or if it is one of several.
    """
    sources = sources_in(source)
    if len(sources) == 1:
        annotations = _read_one(sources[0], options, for_training, may_be_bare)
    else:
        annotations = _joined(_read_several(sources, options, for_training))
    for name, (purpose, applies) in _USES.items():
        if getattr(options, name) is not None and not applies(annotations):
            raise ValueError(f"{flag(name)} is for {purpose}, and this data is {annotations.format}. Leave it out.")
    if options.class_folders:
        _label_by_folder(annotations, source, options)
    _make_ids_unique(annotations)
    _keep_named_attributes(annotations)
    if "group" in annotations.columns:
        for item in annotations.items:
            item.group = item.group or item.id  # An item in no group is a group of its own.
    return annotations


def sources_in(source: Any) -> list[Any]:
    """A list of paths or data sets is several sources."""
    is_list = isinstance(source, list | tuple) and source
    if is_list and all(_is_path(one) or hasattr(one, "column_names") for one in source):
        return list(source)
    return [source]


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _read_one(source: Any, options: ReadOptions, for_training: bool, may_be_bare: bool) -> Annotations:
    if options.media_folder and for_training and not options.media_folder.is_dir():
        raise FileNotFoundError(f"--media {options.media} is not a folder. Name the folder that holds the media.")
    if options.media and options.features:
        raise ValueError("--features takes the place of the pictures or clips in --media. Give one of them.")
    try:
        parts, data_folder = _read_parts(source, options)
    except NoAnnotationsError:
        data_folder = absolute_path(source)
        pictures = pictures_in(data_folder) if may_be_bare else []
        if not pictures:
            raise
        logger.info("%s holds no captions, and %d pictures or clips.", source, len(pictures))
        return _bare_folder(data_folder, pictures, for_training)
    if options.named_columns and not any(part.columns for part in parts):
        raise ValueError(
            f"{parts[0].source} ({parts[0].format}) has no column {options.named_columns[0]!r}: "
            "this format has no columns. Leave the option out, or name a table."
        )
    if not any(part.items for part in parts) and not (may_be_bare and parts[0].format == CaptionLog.name):
        raise ValueError(f"{parts[0].source} lists no pictures or clips. It needs a file name and a caption for each.")
    return _assembled(source, parts, data_folder, options, for_training)


def _read_parts(source: Any, options: ReadOptions) -> tuple[list[Annotations], Path | None]:
    """A part for each file or split, and the folder that the user named."""
    if not _is_path(source):
        return read_datasets(source, "the data set", options, Path.cwd()), None
    if not os.fspath(source):
        raise ValueError("The data source is empty. Name a folder, an annotation file or a Hub data set.")
    path = absolute_path(source)
    if path.is_dir():
        return read_saved(path, options) or read_folder(path, options), path
    if path.is_file() and has_media_suffix(path.name):
        raise ValueError(f"{path} is a picture or clip, not annotations. Name the file of captions, or its folder.")
    if path.is_file():
        return [read_file(AnnotationFile(path, options))], None
    if path.exists():
        raise ValueError(f"{source} is a pipe or device. Save the annotations to a file, and name that.")
    if isinstance(source, str) and is_hub_id(source):
        return read_hub(source, options)
    raise FileNotFoundError(
        f"{source} does not exist. Name a folder, an annotation file or a Hub data set (owner/name)."
    )


def _bare_folder(folder: Path, pictures: list[Item], for_training: bool) -> Annotations:
    """Files that a walk has just found need no looking for."""
    for item in pictures:
        item.split = item.split or "train"
        if for_training:
            item.file = storable_path(item.file)
    return Annotations(str(folder), BARE_FOLDER, folder, _by_split(pictures), credit=Credit(readable_name(folder.name)))


def _assembled(
    source: Any, parts: list[Annotations], data_folder: Path | None, options: ReadOptions, for_training: bool
) -> Annotations:
    """Finds each item's file, split and object labels."""
    for part in parts:
        _drop_spreadsheet_errors(part)
    instance_files = add_instances(parts, options, look_beside=for_training)
    if not options.features:
        locate_media(parts, options.media_folder, data_folder, strict=for_training)
    items = [item for part in parts for item in part.items]
    if options.split_column is None and not any(item.split for item in items):
        _split_by_folder(items, options.media_folder or parts[0].folder)
    if options.features:
        from dataset_scripts.stored_features import FeatureIndex  # This imports torch.

        FeatureIndex(repeated(options.features)).locate(items)
    elif for_training:
        refuse_links_with_one_file(items)

    whole = _together(parts, _merged(items))
    whole.other_sources += map(str, instance_files)
    whole.object_names += sorted({name for item in items for name in item.objects or ()} - set(whole.object_names))
    if not whole.credit.name:
        whole.credit = Credit(readable_name(absolute_path(source).name) if _is_path(source) else "")
    return whole


def _drop_spreadsheet_errors(part: Annotations) -> None:
    faulty = [item for item in part.items if any(map(is_spreadsheet_error, item.captions))]
    if faulty:
        error = next(filter(is_spreadsheet_error, faulty[0].captions))
        names = some([item.id for item in faulty], 3)
        logger.warning("%s: left out captions that are spreadsheet errors, such as %s: %s.", part.source, error, names)
    for item in faulty:
        item.captions = [caption for caption in item.captions if not is_spreadsheet_error(caption)]


def _split_by_folder(items: list[Item], root: Path) -> None:
    """Files in `train/` and `test/` have those splits, as in a Hugging Face image folder."""
    folders = [item.file.removeprefix(str(root)).rpartition(os.sep)[0] for item in items]
    splits = {folder: split_among(Path(folder).parts) for folder in set(folders)}
    if "train" in splits.values() and len(set(splits.values()) - {None}) > 1:
        for item, folder in zip(items, folders, strict=True):
            item.split = splits[folder]


def _address(name: str) -> str | None:
    """Of a link, without the `http` or `https` in which two spellings of it may differ."""
    return name.partition("://")[2] if is_link(name) and not name.startswith("file") else None


def refuse_links_with_one_file(items: list[Item]) -> None:
    """A link is matched by its last parts, which many links share."""
    owners: dict[str, str] = {}
    for item in items:
        if address := _address(item.id):
            other = owners.setdefault(item.file, item.id)
            if _address(other) != address and Path(item.file).exists():
                raise ValueError(
                    f"The links {other} and {item.id} both match {item.file}. Save each picture in folders as its "
                    "link has them, or add a column of file names and name it with --file-column."
                )


def _merged(items: list[Item]) -> list[Item]:
    """One item for each file of a split, though it be written in two ways or in two shards."""
    firsts: dict[tuple[str, ...], Item] = {}
    for item in items:
        item.split = item.split or "train"
        name = item.id if item.views else without_media_suffix(item.id.replace("\\", "/").rpartition("/")[2])
        key = (item.split, item.file, folded(_address(item.id) or name), *(item.context or {}).values())
        first = firsts.setdefault(key, item)
        if first is not item:
            first.absorb(item)
    return list(firsts.values())


def _together(parts: list[Annotations], items: list[Item]) -> Annotations:
    """Where the parts differ in what was detected, the first wins."""
    return replace(
        parts[0],
        items=_by_split(items),
        other_sources=[source for part in parts for source in part.sources],
        format=" and ".join(dict.fromkeys(part.format for part in parts)),
        columns={role: names for part in reversed(parts) for role, names in part.columns.items()},
        object_names=list(dict.fromkeys(name for part in parts for name in part.object_names)),
        subset=next((part.subset for part in parts if part.subset), None),
    )


def _by_split(items: list[Item]) -> list[Item]:
    return [item for split in SPLITS for item in items if item.split == split]


def _read_several(sources: list[Any], options: ReadOptions, for_training: bool) -> list[Annotations]:
    """A caption log has no columns, and is read last, so that it can follow pictures that have been renamed."""
    others = {
        place: _read_one(one, options, for_training, may_be_bare=True)
        for place, one in enumerate(sources)
        if not _is_log(one, options)
    }

    def files() -> list[str]:
        listed = [item.file for other in others.values() for item in other.items]
        return listed + [item.file for item in unlisted_pictures(sources, options, listed)]

    def read(log: Path) -> Annotations:
        return _assembled(log, [read_beside(log, files)], None, ReadOptions(features=options.features), for_training)

    return [others.get(place) or read(absolute_path(one)) for place, one in enumerate(sources)]


def _is_log(source: Any, options: ReadOptions) -> bool:
    is_file = _is_path(source) and absolute_path(source).is_file()
    return is_file and CaptionLog().recognises(AnnotationFile(absolute_path(source), options))


def _joined(sources: list[Annotations]) -> Annotations:
    """Each picture gets all its captions and one split. It is known by its content, whatever its name."""
    by_content: dict[str, list[Item]] = defaultdict(list)
    for source in sources:
        contents = contents_of(item.file for item in source.items)
        # A source's own copies of a picture stay apart, as they would if it were read alone.
        earlier = set(by_content)
        for item in source.items:
            content = contents.get(item.file, item.file)
            if content in earlier:
                _join_copy(item, by_content[content])
            else:
                by_content[content].append(item)
    items = [item for copies in by_content.values() for item in copies]
    for item in items:
        item.captions = [text for text in item.captions if text not in item.withdrawn]
        item.model_captions = [text for text in item.model_captions if text not in (*item.withdrawn, *item.captions)]
    whole = _together(sources, items)
    fields = zip(*(astuple(source.credit) for source in sources), strict=True)
    whole.credit = Credit(*("; ".join(dict.fromkeys(filter(None, texts))) for texts in fields))
    return whole


def _join_copy(item: Item, copies: list[Item]) -> None:
    first = next((copy for copy in copies if copy.file == item.file), copies[0])
    item.captions = [text for text in item.captions if text not in first.captions]
    first.absorb(item)
    first.model_captions = list(dict.fromkeys(first.model_captions))
    # What any source holds out stays out of training.
    split = max((str(one.split) for one in (item, *copies)), key=SPLITS.index)
    for copy in copies:
        copy.split = split


def _label_by_folder(annotations: Annotations, source: Any, options: ReadOptions) -> None:
    """The pictures that have no caption join the data, since they have a label."""
    if annotations.object_names or options.features:
        raise ValueError("--class-folders is for pictures that have no other labels. Leave it out.")
    annotations.items += unlisted_pictures(source, options, (item.file for item in annotations.items))
    for item in annotations.items:
        item.objects = [readable_name(Path(item.file).parent.name)]
    annotations.object_names = sorted({name for item in annotations.items for name in item.objects or ()})
    if len(annotations.object_names) < 2:
        raise ValueError("--class-folders needs a folder for each class, and these pictures are all in one.")


def unlisted_pictures(source: Any, options: ReadOptions, listed: Iterable[str]) -> list[Item]:
    """The pictures and clips in the data's folders that no annotation names, and that no split folder holds out."""
    files = set(real_paths(listed))
    if options.features or any(map(os.path.isdir, files)):  # The frames of a clip are no pictures of their own.
        return []
    places = [options.media] if options.media else sources_in(source)
    folders = [absolute_path(one) for one in places if _is_path(one) and absolute_path(one).is_dir()]
    pictures = [item for folder in folders for item in pictures_in(folder)]
    found = dict(zip(real_paths(item.file for item in pictures), pictures, strict=True))
    if not files & found.keys():  # Then these are the sources of joined or unpacked inputs, or unrelated.
        return []
    unlisted = [item for file, item in found.items() if file not in files and item.split in (None, "train")]
    return [Item(item.id, storable_path(item.file), [], "train") for item in unlisted]


def _make_ids_unique(annotations: Annotations) -> None:
    """A repeated id gets its split as a prefix. Test items keep theirs, because predictions are matched by it."""
    written = {item.id for item in annotations.items}
    taken: set[str] = set()
    repeats: Counter[str] = Counter()
    for split, items in reversed(annotations.splits.items()):
        for item in items:
            if item.id in taken:
                name = item.id = f"{split}/{item.id}"
                while item.id in taken or item.id in written:
                    repeats[name] += 1
                    item.id = f"{name}#{repeats[name] + 1}"
            taken.add(item.id)


def _keep_named_attributes(annotations: Annotations) -> None:
    """Over all sources at once, since one may hold the columns and another the captions."""
    items = [item for item in annotations.items if item.attributes]
    cells = [item.attributes or {} for item in items]
    names = fact_columns(cells, [item.captions for item in items], [item.model_captions for item in items])
    for item in items:
        item.attributes = {name: checked_text(cell) for name in names if (cell := (item.attributes or {}).get(name))}
    if names:
        annotations.columns["attributes"] = names
