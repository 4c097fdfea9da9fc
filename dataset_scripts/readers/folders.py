"""Finds the annotations in a data folder, and the pictures that its other annotation files speak for.

A folder is searched, with subfolders such as `annotations/` and `train/`, for the first of these: `metadata.jsonl` (or
`.csv`, `.parquet`), the files of a known data set or of img2dataset, a token file, other tables, text files beside the
pictures, and the photos' own metadata. A file that names none of the media is passed over. Several files are joined if
they are shards or one for each split; otherwise you are asked to name one. A table may be gzipped, or alone in a zip. A
file's format is told by its content.

Splits come from the first of: the annotations, where a blank cell trains; lists of names such as `splits/train.txt`;
the names of the annotation files; media folders named `train/` and `val/` or `test/`. `val`, `valid`, `dev` and `eval`
mean `validation`, and `restval` means `train`. If joined sources disagree, test wins over validation, and that over
training.
"""

import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from dataset_scripts.readers.caption_log import REVIEW_SUFFIX
from dataset_scripts.readers.coco import official_files
from dataset_scripts.readers.columns import NoCaptionsError
from dataset_scripts.readers.format import AnnotationFile, credit_for
from dataset_scripts.readers.items import Annotations, ReadOptions
from dataset_scripts.readers.media_search import ANNOTATION_FOLDER, visible_entries
from dataset_scripts.readers.registry import FORMATS, format_of, read_file
from dataset_scripts.readers.rows import AnyTable
from dataset_scripts.readers.sidecars import caption_files, is_collection, read_sidecars
from dataset_scripts.tables.names import (
    base_name,
    folded,
    has_media_suffix,
    is_by_product,
    some,
    split_among,
    split_named,
    split_within,
    without_media_suffix,
)
from dataset_scripts.tables.reading import binary_format, read_table
from dataset_scripts.tables.table import is_phrase
from dataset_scripts.tables.text_files import PACKED_SUFFIXES, is_json, plain_path, read_start, read_text

logger = logging.getLogger(__name__)

_METADATA = re.compile(r"metadata\.(?!json$|tar$|tgz$)\w+", re.IGNORECASE)
_CANDIDATE = re.compile(
    r".*\.(csv|tsv|tab|txt|token|jsonl?|ndjson|parquet|xlsx?|ods)|(captions|annotations)(\.dat)?", re.IGNORECASE
)
_NOT_CAPTIONS = re.compile(
    r"(readme|licen[cs]e|instances_|person_keypoints_|panoptic_|stuff_|dataset_infos?\.|gone\.tsv).*|.*lemma.*"
    r"|(expert|crowdflower)annotations\.txt",
    re.IGNORECASE,
)
_MENTIONS_CAPTIONS = re.compile(r"\.(jpe?g|png|gif|webp|mp4|avi)\b|\A.*[\t,;|\"]captions?\b", re.IGNORECASE)
_SHARD = re.compile(r"(.*?)[-_]?\d+(-of-\d+.*)?\.(parquet|jsonl|tar|tgz)")

_BETWEEN_CELLS = re.compile(r"""[\n\r\t,;|"'/\\#?=\[\]{}:]""")
_JSON_ESCAPES = re.compile(r"(\\u[0-9a-fA-F]{4})+")
_NOTHING_FOUND = (
    "holds no annotations that can be read. It needs a table of file names and captions (CSV, XLSX, JSON, JSON Lines "
    "or Parquet), a known data set's or tool's files, a .txt beside each picture, or descriptions in the photos' "
    "metadata. If they are elsewhere, name that file, and this folder with --media. To write some, run "
    "`captioner review`."
)

_Parts = dict[Path, Annotations]


class NoAnnotationsError(ValueError):
    """The folder may still hold pictures."""


def read_folder(folder: Path, options: ReadOptions) -> list[Annotations]:
    """Reads the first of: metadata files, a known format's files, other tables, and what lies with each picture."""
    paths, has_sidecars = annotation_files(folder)
    for log in [path for path in paths if path.name.endswith(REVIEW_SUFFIX)]:
        logger.info("%s is a review, which is read only if it is named as another --data.", log)
        paths.remove(log)
    paths = _without_packed_copies(folder, paths)
    if options.coco_year:
        return [read_file(AnnotationFile(path, options)) for path in official_files(paths, options.coco_year)]
    parts = _read_known_files(folder, paths, has_sidecars, options)
    if not parts:
        parts, refusals = _read_tables(paths, options)
        if sidecars := _sidecars_in_place_of(parts, folder, options):
            return [sidecars]
        _require_all_tables(folder, list(parts), refusals)
    if has_sidecars:
        logger.warning("%s: reading %s, and not the text files beside the media.", folder, next(iter(parts)).name)
    for path, part in parts.items():
        split = _split_of(folder, path)
        if split and (len(parts) > 1 or path.parent != folder or split == "train"):
            for item in part.items:
                item.split = item.split or split
        if not part.credit.name:
            part.credit = credit_for(folder.name)
    return list(parts.values())


def _read_known_files(folder: Path, paths: list[Path], has_sidecars: bool, options: ReadOptions) -> _Parts:
    files = [AnnotationFile(path, options) for path in paths]
    metadata = [file for file in files if _is_metadata(file.path.name)]
    if metadata or not (has_sidecars or any(map(_may_be_table, paths))):
        metadata += [AnnotationFile(path, options) for path in _metadata_below(folder, set()) if path not in paths]
    found = metadata or next(filter(None, (known.find(folder, files) for known in FORMATS)), [])
    if not all(format_of(file).is_whole_set for file in found):
        _require_one_set(folder, [file.path for file in found])
    return {file.path: read_file(file) for file in found}


def _sidecars_in_place_of(tables: _Parts, folder: Path, options: ReadOptions) -> Annotations | None:
    """If the tables name none of the pictures."""
    if any(map(_names_media, tables.values())) or not (sidecars := read_sidecars(folder, options)):
        return None
    names = {without_media_suffix(base_name(item.id)) for item in sidecars.items}
    if any(base_name(item.file) in names for table in tables.values() for item in table.items):
        return None
    _pass_over(list(tables), "names none of the folder's pictures or clips")
    return sidecars


def _require_all_tables(folder: Path, read: list[Path], refusals: dict[Path, ValueError]) -> None:
    if not read:
        raise NoAnnotationsError("\n".join([f"{folder} {_NOTHING_FOUND}", *map(str, list(refusals.values())[:3])]))
    _require_one_set(folder, read)
    # The test split must not vanish because its columns were not understood.
    for path, refusal in refusals.items():
        if all(_split_of(folder, one) for one in (path, *read)):
            raise refusal


def annotation_files(folder: Path) -> tuple[list[Path], bool]:
    """Files that may hold annotations: in the folder, and in subfolders named for annotations or for a split.

    Also whether a picture there has a text file.
    """
    seen: set[str] = set()
    paths, has_sidecars = [], False
    places = [(folder, 0)]
    for place, depth in places:
        entries = visible_entries(str(place), seen)
        names = {entry.name for entry in entries}
        captioned = [entry.name for entry in entries if has_media_suffix(entry.name) or _may_be_frames(entry)]
        sidecars = {text for name in captioned for text in caption_files(name, names)}
        has_sidecars |= any(caption_files(name, names) for name in captioned if has_media_suffix(name))
        sidecars |= {f"{without_media_suffix(name)}.json" for name in names if has_media_suffix(name)}
        sidecars |= _takeout_files(place, names)
        for entry in entries:
            if entry.is_dir():
                if depth < 2 and (ANNOTATION_FOLDER.fullmatch(entry.name) or split_named(entry.name)):
                    places.append((Path(entry.path), depth + 1))
            elif entry.name not in sidecars and entry.is_file() and _may_be_annotations(entry.name):
                paths.append(Path(entry.path))
    return paths, has_sidecars


def _takeout_files(folder: Path, names: set[str]) -> set[str]:
    """Those of Google Takeout, which also describe the album, and photos that went into another archive."""
    files = {name for name in names if name.lower().endswith(".json")}
    of_photos = {name for name in files if any(map(has_media_suffix, accumulate(name.split("."), "{}.{}".format)))}
    if not (of_photos and _opens_with_title(folder / min(of_photos))):
        return set()
    return of_photos | {name for name in files - of_photos if _opens_with_title(folder / name)}


def _opens_with_title(path: Path) -> bool:
    return path.is_file() and bool(re.match(r'\s*{\s*("albumData": *{\s*)?"title"', read_start(path)))


def _is_metadata(name: str) -> bool:
    return bool(_METADATA.fullmatch(plain_path(Path(name)).name))


def _metadata_below(folder: Path, seen: set[str]) -> Iterator[Path]:
    """`datasets` reads such a file in any subfolder of an image folder."""
    for entry in visible_entries(str(folder), seen):
        if entry.is_dir():
            if not is_by_product(f"{entry.name}/"):
                yield from _metadata_below(Path(entry.path), seen)
        elif entry.name in ("metadata.csv", "metadata.jsonl", "metadata.parquet"):
            yield Path(entry.path)


def _without_packed_copies(folder: Path, paths: list[Path]) -> list[Path]:
    """Beside loose tables, an archive is a copy or a download, unless it is for a split that they lack."""
    packed = [path for path in paths if path.name.lower().endswith((*PACKED_SUFFIXES, ".tar", ".tgz"))]
    loose = sorted(set(paths) - set(packed))
    tables = [path for path in loose if _may_be_table(path)] if packed else []
    if not tables:
        return paths
    splits = {_split_of(folder, path) for path in tables}
    needed = [path for path in packed if None not in splits and _split_of(folder, path) not in {None, *splits}]
    _pass_over([path for path in packed if path not in needed and path.suffix != ".tar"], "is packed")
    return loose + needed


def _may_be_table(path: Path) -> bool:
    return bool(binary_format(path) or _MENTIONS_CAPTIONS.search(read_start(path)))


def _pass_over(paths: list[Path], reason: str) -> None:
    for path in paths[:3]:
        logger.info("%s %s, and is not read. To read it, name it in place of the folder.", path, reason)


def _may_be_annotations(name: str) -> bool:
    has_own_suffix = any(name.lower().endswith(known.suffixes) for known in FORMATS)
    is_candidate = has_own_suffix or _CANDIDATE.fullmatch(plain_path(Path(name)).name)
    return bool(is_candidate) and not _NOT_CAPTIONS.fullmatch(name)


def _may_be_frames(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir() and not (is_collection(entry.name) or ANNOTATION_FOLDER.fullmatch(entry.name))


def _read_tables(paths: list[Path], options: ReadOptions) -> tuple[_Parts, dict[Path, ValueError]]:
    """The tables that hold captions, and why each other one does not. A broken table of captions is an error."""
    parts: _Parts = {}
    refusals: dict[Path, ValueError] = {}
    for path in paths:
        file, suffix = AnnotationFile(path, options), plain_path(path).suffix.lower()
        if suffix == ".txt" and not _has_columns(file):
            continue
        try:
            part = read_file(file)
            if suffix == ".json" and _may_be_settings(part, is_alone=len(paths) == 1):
                raise NoCaptionsError(f"{path} names no media files. If it holds the captions, name it directly.")
            parts[path] = part
        except NoCaptionsError as error:
            refusals[path] = error
        except ValueError as error:
            if binary_format(path) or _MENTIONS_CAPTIONS.search(read_start(path, options.encoding)):
                raise
            refusals[path] = error
    if any(map(_names_media, parts.values())):
        strays = [path for path, part in parts.items() if _is_mapping(part) and not _names_media(part)]
        strays = [path for path in strays if not split_within(path.stem)]
        _pass_over(strays, "names no media files")
        parts = {path: part for path, part in parts.items() if path not in strays}
    return parts, refusals


def _has_columns(file: AnnotationFile) -> bool:
    """Notes and split lists are text files too."""
    lines = [line for line in file.start.split("\n") if line.strip()][:50]
    in_columns = sum(bool(re.search(r"[\t,;|]", line)) for line in lines) > len(lines) / 2
    return in_columns or is_json(file.start) or not isinstance(format_of(file), AnyTable)


def _names_media(part: Annotations) -> bool:
    return any(has_media_suffix(item.file) for item in part.items)


def _is_mapping(part: Annotations) -> bool:
    return part.format == "JSON" and part.columns.get("file") == ["id"]


def _may_be_settings(part: Annotations, is_alone: bool) -> bool:
    """Any JSON object reads as a mapping of ids to captions, one of settings or statistics too."""
    if not _is_mapping(part) or _names_media(part):
        return False
    worded = [item for item in part.items if any(map(is_phrase, item.captions))]
    if is_alone:
        return not any(letter.isalpha() for item in part.items for text in item.captions for letter in text)
    return len(worded) <= len(part.items) / 2 and not any(len(item.captions) > 1 for item in worded)


def _split_of(folder: Path, path: Path) -> str | None:
    *parents, _ = path.relative_to(folder).parts
    return split_within(plain_path(path).stem) or split_among(parents)


def _require_one_set(folder: Path, paths: list[Path]) -> None:
    """Several files are one data set if each is for another split or subfolder, or they are numbered shards."""
    sets: dict[str | None, set[object]] = {}
    is_for_each_folder = len({path.parent for path in paths if _is_metadata(path.name)}) == len(paths)
    for path in paths:
        shard = _SHARD.fullmatch(plain_path(path).name)
        member = (path.parent, shard[1]) if shard else path
        sets.setdefault(_split_of(folder, path), set()).add(folder if is_for_each_folder else member)
    if any(len(members) > 1 for members in sets.values()) or (None in sets and len(sets) > 1):
        names = some([str(path.relative_to(folder)) for path in paths], 10)
        raise ValueError(
            f"{folder} holds several annotation files: {names}. Name the one to use instead of the folder."
        )


def named_elsewhere(files: Sequence[str], sources: Sequence[Any], media: Any, read: Sequence[str]) -> set[str]:
    """Those of `files` that have a text file, or whose name is in an annotation file other than those `read`.

    Names are looked for anywhere in a file, so a list with no captions counts, and so does a table that no reader
    understands. A name that matches by chance only costs a picture that nobody captioned.
    """
    if not files:
        return set()
    paths = [Path(one).expanduser().absolute() for one in (*sources, media) if isinstance(one, str | os.PathLike)]
    folders = {path if path.is_dir() else path.parent for path in paths if path.exists()}
    folders |= {folder.parent for folder in folders if split_named(folder.name)}
    others = {path.resolve() for folder in folders for path in annotation_files(folder)[0]}
    others -= {Path(name).resolve() for name in read}
    # A review's answers are training data that was not given, and hold nothing out.
    names = {name for path in others if not path.name.endswith(REVIEW_SUFFIX) for name in _names_in(path)}
    listings = {folder: {entry.name for entry in folder.glob("*")} for folder in {Path(file).parent for file in files}}

    def is_named(path: Path) -> bool:
        name = folded(path.name)
        has_text = caption_files(path.name, listings[path.parent]) and not any(map(path.is_relative_to, read))
        return bool(has_text) or _parts(name)[-1] in names or _parts(without_media_suffix(name))[-1] in names

    return {file for file in files if is_named(Path(file))}


def _names_in(path: Path) -> Iterator[str]:
    with suppress(ValueError, OSError):  # What cannot be read is no annotation file.
        text = repr(read_table(path).rows) if binary_format(path) else read_text(path)
        text = _JSON_ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), text)
        for cell in _parts(folded(f"{text}\n{unquote(text)}")):
            yield cell
            yield from (word for word in cell.split() if "." in word)


def _parts(text: str) -> list[str]:
    return [part.strip() for part in _BETWEEN_CELLS.split(text)]
