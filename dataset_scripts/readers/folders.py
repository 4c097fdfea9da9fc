"""Finds the annotations in a data folder."""

import os
import re
from pathlib import Path

from dataset_scripts.readers import coco, credits
from dataset_scripts.readers.columns import NoCaptionsError
from dataset_scripts.readers.dataset_objects import read_saved
from dataset_scripts.readers.format import AnnotationFile
from dataset_scripts.readers.items import Part, ReadOptions
from dataset_scripts.readers.media_search import ANNOTATION_FOLDER, visible_entries
from dataset_scripts.readers.registry import FORMATS, format_of, read_file
from dataset_scripts.readers.rows import AnyTable
from dataset_scripts.readers.sidecars import caption_files, is_collection, read_sidecars
from dataset_scripts.tables.json_files import is_json
from dataset_scripts.tables.names import has_media_suffix, some, split_named, split_within, without_media_suffix
from dataset_scripts.tables.reading import binary_format
from dataset_scripts.tables.text_files import read_start

_CANDIDATE = re.compile(
    r".*\.(csv|tsv|tab|txt|token|jsonl?|ndjson|parquet|xlsx?|ods)|(captions|annotations)(\.dat)?", re.IGNORECASE
)
_NOT_CAPTIONS = re.compile(
    r"(readme|licen[cs]e|instances_|person_keypoints_|panoptic_|stuff_|dataset_infos?\.|gone\.tsv).*|.*lemma.*"
    r"|(expert|crowdflower)annotations\.txt",
    re.IGNORECASE,
)
_MENTIONS_CAPTIONS = re.compile(r"\.(jpe?g|png|gif|webp|mp4|avi)\b|\A.*[\t,;|\"]captions?\b", re.IGNORECASE)
_SHARD = re.compile(r"(.*?)[-_]?\d+(-of-\d+.*)?\.(parquet|jsonl)")


def read_folder(folder: Path, options: ReadOptions) -> list[Part]:
    if (folder / "dataset_dict.json").is_file() or ((folder / "state.json").is_file() and any(folder.glob("*.arrow"))):
        return read_saved(folder, options)
    paths = _candidates(folder)
    if options.coco_year:
        return [read_file(path, options) for path in coco.official_files(paths, options.coco_year)]
    files = [AnnotationFile(path, options) for path in paths]
    metadata = [file for file in files if file.path.stem.lower() == "metadata" and file.path.suffix != ".json"]
    found = metadata or next(filter(None, (known.find(folder, files) for known in FORMATS)), [])
    if chosen := [file.path for file in found]:
        _require_one_set(folder, chosen)
        parts = {path: read_file(path, options) for path in chosen}
    else:
        parts, refusals = _read_tables(paths, options)
        if not parts:
            if sidecars := read_sidecars(folder, options):
                return [sidecars]
            raise ValueError("\n".join([_nothing_found(folder), *map(str, list(refusals.values())[:3])]))
        _require_one_set(folder, list(parts))
        # The test split must not vanish because its columns were not understood.
        for path, refusal in refusals.items():
            if _split_of(folder, path) and all(_split_of(folder, read) for read in parts):
                raise refusal
    for path, part in parts.items():
        if (split := _split_of(folder, path)) and (len(parts) > 1 or path.parent != folder or split == "train"):
            for item in part.items:
                item.split = item.split or split
        if not part.credit.name:
            part.credit = credits.credit_for(folder.name)
    return list(parts.values())


def _candidates(folder: Path) -> list[Path]:
    """Files that may hold annotations: in the folder, and in subfolders named for annotations or for a split."""
    seen: set[str] = set()
    paths = []
    places = [(folder, 0)]
    for place, depth in places:
        entries = visible_entries(str(place), seen)
        names = {entry.name for entry in entries}
        captioned = [entry.name for entry in entries if has_media_suffix(entry.name) or _may_be_frames(entry)]
        sidecars = {text for name in captioned for text in caption_files(name, names)}
        sidecars |= {f"{without_media_suffix(name)}.json" for name in names if has_media_suffix(name)}
        for entry in entries:
            if entry.is_dir():
                if depth < 2 and (ANNOTATION_FOLDER.fullmatch(entry.name) or split_named(entry.name)):
                    places.append((Path(entry.path), depth + 1))
            elif entry.name not in sidecars and entry.is_file() and _may_be_annotations(entry.name):
                paths.append(Path(entry.path))
    return paths


def _may_be_annotations(name: str) -> bool:
    has_own_suffix = any(name.lower().endswith(known.suffixes) for known in FORMATS)
    return bool(_CANDIDATE.fullmatch(name) or has_own_suffix) and not _NOT_CAPTIONS.fullmatch(name)


def _may_be_frames(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir() and not (is_collection(entry.name) or ANNOTATION_FOLDER.fullmatch(entry.name))


def _read_tables(paths: list[Path], options: ReadOptions) -> tuple[dict[Path, Part], dict[Path, ValueError]]:
    """The tables that hold captions, and why each other one does not. A broken table of captions is an error."""
    parts: dict[Path, Part] = {}
    refusals: dict[Path, ValueError] = {}
    for path in paths:
        if path.suffix.lower() == ".txt" and not _has_columns(AnnotationFile(path, options)):
            continue
        try:
            part = read_file(path, options)
            if path.suffix.lower() == ".json" and not _names_media(part) and len(paths) > 1:
                raise NoCaptionsError(f"{path} names no media files. If it holds the captions, name it directly.")
            parts[path] = part
        except NoCaptionsError as error:
            refusals[path] = error
        except ValueError as error:
            if binary_format(path) or _MENTIONS_CAPTIONS.search(read_start(path, options.encoding)):
                raise
            refusals[path] = error
    return parts, refusals


def _has_columns(file: AnnotationFile) -> bool:
    """Notes and split lists are text files too."""
    lines = [line for line in file.start.split("\n") if line.strip()][:50]
    in_columns = sum(bool(re.search(r"[\t,;|]", line)) for line in lines) > len(lines) / 2
    return in_columns or is_json(file.start) or not isinstance(format_of(file), AnyTable)


def _names_media(part: Part) -> bool:
    """Any JSON object reads as a mapping of ids to captions, a settings file too."""
    return part.columns.get("file") != ["id"] or any(
        has_media_suffix(item.file) or len(item.captions) > 1 for item in part.items
    )


def _split_of(folder: Path, path: Path) -> str | None:
    *parents, _ = path.relative_to(folder).parts
    return split_within(path.stem) or next(filter(None, map(split_named, parents)), None)


def _require_one_set(folder: Path, paths: list[Path]) -> None:
    """Several files are one data set if each is for another split, or they are numbered shards."""
    sets: dict[str | None, set[object]] = {}
    for path in paths:
        shard = _SHARD.fullmatch(path.name)
        sets.setdefault(_split_of(folder, path), set()).add((path.parent, shard[1]) if shard else path)
    if any(len(members) > 1 for members in sets.values()) or (None in sets and len(sets) > 1):
        names = some([str(path.relative_to(folder)) for path in paths], 10)
        raise ValueError(
            f"{folder} holds several annotation files: {names}. Name the one to use instead of the folder."
        )


def _nothing_found(folder: Path) -> str:
    return (
        f"{folder} holds no annotations that can be read. It needs a table of file names and captions (CSV, XLSX, "
        "JSON, JSON Lines or Parquet), a Flickr, COCO or TGIF file, or a .txt beside each picture. If they are "
        "elsewhere, name that file, and this folder with --media."
    )
