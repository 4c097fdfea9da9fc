"""JSON that lists inputs and their captions, as Karpathy, COCO, VizWiz and MSR-VTT do, and COCO's object labels."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from dataset_scripts.readers.columns import NoCaptionsError
from dataset_scripts.readers.format import (
    COCO,
    KARPATHY_SPLIT,
    MSR_VTT,
    AnnotationFile,
    Format,
    credit_for,
    without_bulk,
)
from dataset_scripts.readers.items import Annotations, Credit, Item, PathName, ReadOptions, repeated
from dataset_scripts.tables.names import base_name, is_caption_column, some, split_within, stem_of
from dataset_scripts.tables.table import captions_in, cell_text, checked_text, split_in
from dataset_scripts.tables.text_files import is_json, parse_json, read_text

logger = logging.getLogger(__name__)

_KARPATHY_START = re.compile(r'"images"\s*:\s*\[.*"sentences"\s*:', re.DOTALL)
OFFICIAL_NAME = re.compile(r"(?:captions|image_info)_(?P<set>train|val|test)(?P<dev>-dev)?(?P<year>\d{4})\.json")

_VIZWIZ_MARKS = ("is_rejected", "is_precanned")

_REMEDY = "Name the instances files of these images with --instances, or do without them with --instances none."


@contextmanager
def explained(path: Path, kind: str) -> Iterator[None]:
    """Turns a surprise in the structure of a JSON file into a message."""
    try:
        yield
    except KeyError as error:
        raise ValueError(
            f"{path}: a record lacks {error}, which {kind} needs. Add it, or get the file again."
        ) from None
    except (TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not laid out as {kind} ({error}). Get or export the file again.") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}.") from None


def first_record(document: Any, key: str) -> dict:
    records = document.get(key) if isinstance(document, dict) else None
    return records[0] if isinstance(records, list) and records and isinstance(records[0], dict) else {}


def _inputs_with_captions(inputs: Iterable[Item], captions: list[dict] | None, kind: str) -> list[Item]:
    """Each record of `captions` names its input by an `image_id`, if `kind` is "image"."""
    by_id: dict[str, Item] = {}
    for item in inputs:
        if by_id.setdefault(item.id, item) is not item:
            raise ValueError(f"the {kind} id {item.id} is listed twice; give each {kind} its own")
    for record in captions or []:
        name = cell_text(record[f"{kind}_id"])
        if name not in by_id:
            raise ValueError(f"a caption is for {kind} {name}, which '{kind}s' does not list; add or remove it")
        try:
            by_id[name].captions += captions_in(record["caption"])
        except ValueError as error:
            raise ValueError(f"{kind} {name}: {error}") from None
    return list(by_id.values())


class KarpathyJson(Format):
    name = "Karpathy JSON"

    def recognises(self, file: AnnotationFile) -> bool:
        return {"sentences", "filename"} <= first_record(file.document, "images").keys()

    def find(self, folder: Path, files: list[AnnotationFile]) -> list[AnnotationFile]:
        found = [file for file in files if is_json(file.start) and _KARPATHY_START.search(file.start)]
        if not found or found[0].options.named_columns:
            return []
        # Karpathy's archive also holds the files for Flickr8k and Flickr30k.
        coco = [file for file in found if file.path.name == "dataset_coco.json" and not any(folder.glob("[Ff]lick*/"))]
        return coco or found

    def items(self, file: AnnotationFile) -> Iterator[Item]:
        with explained(file.path, self.name):
            for image in file.document["images"]:
                name, folder = cell_text(image["filename"]), cell_text(image.get("filepath"))
                in_name = re.fullmatch(r"COCO_[a-z]+\d{4}_0*(\d+)\.jpg", name)
                image_id = cell_text(image.get("cocoid")) or (in_name[1] if in_name else name)
                try:
                    captions, split = captions_in(image["sentences"]), split_in(image.get("split"))
                except ValueError as error:
                    raise ValueError(f"image {name}: {error}") from None
                yield Item(
                    checked_text(image_id), checked_text(f"{folder}/{name}" if folder else name), captions, split
                )

    def credit(self, file: AnnotationFile) -> Credit:
        name = str(file.document.get("dataset"))
        credit = COCO if name == "coco" else credit_for(name)
        if credit.name in ("MS COCO", "Flickr8k", "Flickr30k"):  # Others only borrow the format.
            return replace(credit, citation=f"{credit.citation} {KARPATHY_SPLIT}")
        return credit


class OfficialCoco(Format):
    name = "COCO JSON"

    def recognises(self, file: AnnotationFile) -> bool:
        image = first_record(file.document, "images")
        is_bare = "file_name" in image and not any(map(is_caption_column, image))
        return "id" in image and (is_bare or "annotations" in file.document)

    def find(self, folder: Path, files: list[AnnotationFile]) -> list[AnnotationFile]:
        release = official_files([file.path for file in files], None)
        return [file for file in files if file.path in release]

    def read(self, file: AnnotationFile) -> Annotations:
        path, document = file.path, file.document
        if first_record(document, "annotations").keys() & {"category_id", "caption"} == {"category_id"}:
            raise NoCaptionsError(
                f"{path} holds no captions. Name captions_*.json, and give this file with --instances."
            )
        official = OFFICIAL_NAME.fullmatch(path.name)
        folder = official["set"] + official["year"] if official else ""
        split = split_within(folder)

        def item_of(image: dict) -> Item:
            image_id = checked_text(cell_text(image["id"]))
            name = checked_text(cell_text(image.get("file_name"))) or image_id
            return Item(image_id, f"{folder}/{name}" if folder and "/" not in name else name, [], split)

        with explained(path, self.name):
            items = _inputs_with_captions(map(item_of, document["images"]), self.captions(file), "image")
        is_coco = re.search(r"cocodataset\.org|mscoco\.org", str([document.get("info"), document["images"][0]]))
        root = path.parent.parent if path.parent.name == "annotations" else path.parent
        return Annotations(str(path), self.name, root, items, credit=COCO if is_coco else Credit())

    def captions(self, file: AnnotationFile) -> list[dict] | None:
        return file.document.get("annotations")


def official_files(paths: list[Path], year: int | None) -> list[Path]:
    """The files of one release, among those of a folder."""
    named = {path: match for path in paths if (match := OFFICIAL_NAME.fullmatch(path.name))}
    with_captions = {match["year"] for path, match in named.items() if path.name.startswith("captions")}
    years = sorted(with_captions or {match["year"] for match in named.values()})
    if named and year is None and len(years) > 1:
        raise ValueError(f"{next(iter(named)).parent} holds COCO {' and '.join(years)}. Choose one with --coco-year.")
    chosen = [path for path, match in named.items() if match["year"] == str(year or years[0])]
    if year and not chosen:
        raise ValueError(f"--coco-year {year} needs annotations/captions_train{year}.json or the like; none was found.")
    # test-dev is a subset of test.
    has_full_test = any(named[path]["set"] == "test" and not named[path]["dev"] for path in chosen)
    return [path for path in chosen if not (named[path]["dev"] and has_full_test)]


class VizWiz(OfficialCoco):
    """COCO's layout, with marks on the captions that describe nothing."""

    name = "VizWiz JSON"

    def recognises(self, file: AnnotationFile) -> bool:
        return super().recognises(file) and bool(first_record(file.document, "annotations").keys() & _VIZWIZ_MARKS)

    def find(self, folder: Path, files: list[AnnotationFile]) -> list[AnnotationFile]:
        return []  # Its files are named for their splits, as any tables may be.

    def captions(self, file: AnnotationFile) -> list[dict]:
        every = file.document["annotations"]
        kept = [one for one in every if not any(map(one.get, _VIZWIZ_MARKS))]
        if len(kept) < len(every):
            logger.warning("%s: left out %d captions that are rejected or canned.", file.path, len(every) - len(kept))
        return kept


class MsrVtt(Format):
    name = "MSR-VTT JSON"
    is_whole_set = True

    def recognises(self, file: AnnotationFile) -> bool:
        video = first_record(file.document, "videos")
        return "video_id" in video and ("sentences" in file.document or "start time" in video)

    def find(self, folder: Path, files: list[AnnotationFile]) -> list[AnnotationFile]:
        official = [file for file in files if re.match(r"(train_val|test)_videodatainfo\.json", file.path.name)]
        return super().find(folder, official)

    def items(self, file: AnnotationFile) -> list[Item]:
        def item_of(video: dict) -> Item:
            name = checked_text(cell_text(video["video_id"]))
            return Item(name, name, [], split_in(video.get("split")))

        with explained(file.path, self.name):
            return _inputs_with_captions(map(item_of, file.document["videos"]), file.document.get("sentences"), "video")

    def credit(self, file: AnnotationFile) -> Credit:
        return MSR_VTT if "MSR-VTT" in str(file.document.get("info")) else Credit()


def add_instances(parts: list[Annotations], options: ReadOptions, *, look_beside: bool) -> list[Path]:
    """Sets the `objects` of the items that the files list, and returns the files."""
    if repeated(options.instances) == ["none"]:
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
    if not paths:
        return []
    _label(parts, items, paths)
    for path, its_items in expected.items():
        if path in paths:
            _require_labels(its_items, [path])
        elif any(item.captions for item in its_items):
            logger.warning("%s is missing, so %s images have no object labels.", path, f"{len(its_items):,}")
    return paths


def _named_files(instances: PathName | Sequence[PathName]) -> list[Path]:
    paths = []
    for name in repeated(instances):
        path = Path(name).expanduser()
        found = sorted(path.glob("instances_*.json")) if path.is_dir() else [path]
        if not found or not found[0].is_file():
            raise FileNotFoundError(f"--instances {name}: no such file, nor a folder of instances_*.json. {_REMEDY}")
        paths += found
    return paths


def _files_beside(parts: list[Annotations]) -> dict[Path, list[Item]]:
    """The images in `val2014/` are labelled by `instances_val2014.json`."""
    expected: dict[Path, list[Item]] = {}
    for part in parts:
        if part.format not in (KarpathyJson.name, OfficialCoco.name):
            continue
        by_folder: dict[str, list[Item]] = {}
        for item in part.items:
            by_folder.setdefault(item.file.rpartition("/")[0], []).append(item)
        for folder, items in by_folder.items():
            name = f"instances_{base_name(folder)}.json"
            places = [part.folder / "annotations" / name, part.folder / name, part.folder.parent / "annotations" / name]
            expected.setdefault(next((path for path in places if path.is_file()), places[0]), []).extend(items)
    return expected


def _label(parts: list[Annotations], items: list[Item], paths: list[Path]) -> None:
    names: list[str] = []
    for path in paths:
        its_names, images = _read_instances(path)
        if names and its_names != names:
            raise ValueError(f"{path} and {paths[0]} list different categories. {_REMEDY}")
        names = its_names
        by_name = dict(images.values())
        for item in items:
            stem = stem_of(base_name(item.file))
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


def _read_instances(path: Path) -> tuple[list[str], dict[str, tuple[str, list[str]]]]:
    """The category names in id order, and by image id the file's stem and a name for each instance."""
    document = parse_json(read_text(path), path, slim=without_bulk)
    if not (isinstance(document, dict) and document.get("categories") and "annotations" in document):
        raise ValueError(f"{path} is not an instances file: it has no categories or no annotations. {_REMEDY}")
    with explained(path, "a COCO instances file"):
        in_order = sorted(document["categories"], key=lambda category: int(category["id"]))
        categories = {cell_text(category["id"]): checked_text(cell_text(category["name"])) for category in in_order}
        images: dict[str, tuple[str, list[str]]] = {}
        for image in document["images"]:
            images[cell_text(image["id"])] = stem_of(base_name(cell_text(image.get("file_name")))), []
        for annotation in document["annotations"]:
            image_id, category_id = cell_text(annotation["image_id"]), cell_text(annotation["category_id"])
            if image_id not in images or category_id not in categories:
                raise ValueError(
                    f"an instance has image {image_id} and category {category_id}, which are not both listed; "
                    "get or export the file again"
                )
            images[image_id][1].append(categories[category_id])
    return list(dict.fromkeys(categories.values())), images
