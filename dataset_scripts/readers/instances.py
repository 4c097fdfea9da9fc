"""Object labels from COCO's `instances_*.json`."""

import logging
import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from dataset_scripts.readers import coco
from dataset_scripts.readers.format import without_bulk
from dataset_scripts.readers.items import Item, Part, PathName, ReadOptions
from dataset_scripts.tables.json_files import parse_json
from dataset_scripts.tables.names import base_name, some, without_media_suffix
from dataset_scripts.tables.table import cell_text, checked_text
from dataset_scripts.tables.text_files import read_text

logger = logging.getLogger(__name__)

_REMEDY = "Name the instances files of these images with --instances, or do without them with --instances none."


def add_instances(parts: list[Part], options: ReadOptions, *, look_beside: bool) -> list[Path]:
    """Sets the `objects` of the items that the files list, and returns the files."""
    if options.instances == "none" or options.instances == ["none"]:
        return []
    items = [item for part in parts for item in part.items]
    if options.instances:
        if options.objects_column:
            raise ValueError("--instances and --objects-column both give object labels. Choose one.")
        paths = _named_files(options.instances)
        for item in items:
            item.objects = None
        # A split other than training may go without labels, but none may have them in part.
        _label(parts, items, paths)
        labelled_splits = {item.split for item in items if item.objects is not None} | {"train", None}
        _require_labels([item for item in items if item.split in labelled_splits] or items, paths)
        return paths
    if not look_beside:
        return []
    expected = _files_beside(parts)
    paths = [path for path in expected if path.is_file()]
    if paths:
        _label(parts, items, paths)
        for path, its_items in expected.items():
            if path in paths:
                _require_labels(its_items, [path])
            elif any(item.captions for item in its_items):
                logger.warning("%s is missing, so %s images have no object labels.", path, f"{len(its_items):,}")
    return paths


def _named_files(instances: PathName | Sequence[PathName]) -> list[Path]:
    paths = []
    for name in [instances] if isinstance(instances, str | os.PathLike) else instances:
        path = Path(name).expanduser()
        found = sorted(path.glob("instances_*.json")) if path.is_dir() else [path]
        if not found or not found[0].is_file():
            raise FileNotFoundError(f"--instances {name}: no such file, nor a folder of instances_*.json. {_REMEDY}")
        paths += found
    return paths


def _files_beside(parts: list[Part]) -> dict[Path, list[Item]]:
    """The images in `val2014/` are labelled by `instances_val2014.json`."""
    expected: dict[Path, list[Item]] = {}
    for part in parts:
        if part.format not in (coco.KarpathyJson.name, coco.OfficialCoco.name):
            continue
        by_folder: dict[str, list[Item]] = {}
        for item in part.items:
            by_folder.setdefault(item.file.rpartition("/")[0], []).append(item)
        for folder, items in by_folder.items():
            name = f"instances_{base_name(folder)}.json"
            places = [part.folder / "annotations" / name, part.folder / name, part.folder.parent / "annotations" / name]
            expected.setdefault(next((path for path in places if path.is_file()), places[0]), []).extend(items)
    return expected


def _label(parts: list[Part], items: list[Item], paths: list[Path]) -> None:
    names: list[str] = []
    for path in paths:
        its_names, images = _read(path)
        if names and its_names != names:
            raise ValueError(f"{path} and {paths[0]} list different categories. {_REMEDY}")
        names = its_names
        by_name = dict(images.values())
        for item in items:
            stem = _stem(item.file)
            name, objects = images.get(item.id, ("", None))
            # An id alone proves nothing, but 2014's COCO_val2014_000000000042 is 2017's 000000000042.
            if objects is not None and (name.endswith(stem) or stem.endswith(name)):
                item.objects = objects
            elif stem in by_name:
                item.objects = by_name[stem]
    for part in parts:
        part.object_names = names


def _require_labels(items: list[Item], paths: list[Path]) -> None:
    if missing := [base_name(item.file) for item in items if item.objects is None]:
        raise ValueError(
            f"{some([str(path) for path in paths])} does not match the captions: it lacks {len(missing):,} of "
            f"{len(items):,} images ({some(missing, 3)}). {_REMEDY}"
        )


def _stem(name: str) -> str:
    return unicodedata.normalize("NFC", without_media_suffix(base_name(name)))


def _read(path: Path) -> tuple[list[str], dict[str, tuple[str, list[str]]]]:
    """The category names in id order, and by image id the file's stem and a name for each instance."""
    document = parse_json(read_text(path), path, slim=without_bulk)
    if not (isinstance(document, dict) and document.get("categories") and "annotations" in document):
        raise ValueError(f"{path} is not an instances file: it has no categories or no annotations. {_REMEDY}")
    with coco.explained(path, "a COCO instances file"):
        in_order = sorted(document["categories"], key=lambda category: int(category["id"]))
        categories = {cell_text(category["id"]): checked_text(cell_text(category["name"])) for category in in_order}
        images: dict[str, tuple[str, list[str]]] = {
            cell_text(image["id"]): (_stem(cell_text(image.get("file_name"))), []) for image in document["images"]
        }
        for annotation in document["annotations"]:
            image_id, category_id = cell_text(annotation["image_id"]), cell_text(annotation["category_id"])
            if image_id not in images or category_id not in categories:
                raise ValueError(
                    f"an instance has image {image_id} and category {category_id}, which are not both listed; "
                    "get or export the file again"
                )
            images[image_id][1].append(categories[category_id])
    return list(dict.fromkeys(categories.values())), images
