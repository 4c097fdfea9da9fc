"""Finds the file that an annotation names, on the disk or in a zip archive beside the annotations.

A name is tried beside the annotations and in `images/`, or in `--media`. Failing that, it is looked up in subfolders,
with no regard to a missing extension, case or Unicode normal form, and then in the zip archives beside the annotations.
Backslashes and absolute paths from another machine work. A link is matched by its file name, and never fetched. Two
files for one id is an error. Media inside a table or an archive is written once to the cache, under a name made from
its content.

Hidden names, a NAS's thumbnails, masks named `*-masklabel.png` and the clip of a Live Photo are passed over.
"""

import logging
import os
import re
import shlex
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import xxhash

from caption_common.atomic import new_link
from dataset_scripts.cache import cache_root, folder_of_views
from dataset_scripts.readers.items import Annotations, Item
from dataset_scripts.schema import is_locator
from dataset_scripts.tables.arrow import stored_media
from dataset_scripts.tables.names import (
    base_name,
    folded,
    has_media_suffix,
    is_by_product,
    is_link,
    some,
    split_within,
    without_media_suffix,
)
from dataset_scripts.tables.text_files import require_within_limits, unpacking

logger = logging.getLogger(__name__)

ANNOTATION_FOLDER = re.compile(
    r"annotations?|captions?|labels?|metadata|data|.*_text|caption_datasets|karpathy", re.IGNORECASE
)
_MEDIA_FOLDER = re.compile(
    r"(.*[_ -])?(images?|imgs?|photos?|pictures?|pics|videos?|clips|gifs|frames|media)"
    r"|flicke?r.*|(train|val|test)[a-z]*\d*"
)
# Label Studio's names for a file that it serves from the disk, and for an upload, to which it adds a prefix.
_SERVED_FILE = re.compile(r"/data/local-files/\?d=([^&]+)")
_UPLOADED_FILE = re.compile(r"(?:^|/)upload/(?:\d+/)?(?:[0-9a-f]{8}-)?([^/]+)$")


class AmbiguousMediaError(ValueError):
    pass


class _Place(NamedTuple):
    """`depth` does not count folders such as `images/`, which are as good a place as their parent."""

    path: str
    parents: tuple[str, ...]
    depth: int


class MediaSearch:
    """Tries the name as written, then an index that forgives a missing extension, case and Unicode normal form.

    `folder` is that of the annotations. Its subfolders are searched if their names suggest media or an
    annotation names them; all are if it lies in `data_folder`, the folder that the user named.
    """

    def __init__(self, folder: Path, media: Path | None, data_folder: Path | None) -> None:
        self._media_given = media is not None
        self._search_all = media is not None or data_folder is not None
        self._roots = [media or folder]
        if media is None and ANNOTATION_FOLDER.fullmatch(folder.name) and folder != data_folder:
            self._roots.append(folder.parent)
        images = [root / "images" for root in self._roots if media is None and (root / "images").is_dir()]
        self._direct = [str(place) for place in (self._roots[0], *images[:1])]
        self._index: dict[str, list[_Place]] = defaultdict(list)
        self._seen: set[str] = set()
        self._passed_over: dict[str, str] = {}

    def find(self, written: str, split: str | None) -> str:
        """The absolute path of the file, or where it was expected."""
        name = written.replace("\\", "/")
        if served := _SERVED_FILE.search(name):
            name = "/" + unquote(served[1]).lstrip("/")
        elif is_link(name):
            name = unquote(urlsplit(name).path)
        expected = [os.path.normpath(os.path.join(place, name)) for place in self._direct]  # noqa: PTH118
        found = [path for path in dict.fromkeys(expected) if os.path.isfile(path)]  # noqa: PTH113
        if not found and "\\" in written and os.path.isfile(literal := f"{self._direct[0]}/{written}"):  # noqa: PTH113
            return literal
        if not found:
            # Without an extension, the name may be that of a folder of frames, or of a file that has one.
            folders = [path for path in expected if path not in self._direct and os.path.isdir(path)]  # noqa: PTH112
            found = folders if folders and "/" in name else list(dict.fromkeys(folders + self._look_up(name, split)))
        if not found and (upload := _UPLOADED_FILE.search(name)):
            names = (unquote(upload[0].rpartition("/")[2]), unquote(upload[1]), _as_uploaded(unquote(upload[1])))
            found = next(filter(None, (self._look_up(f"/{one}", split) for one in names)), [])
        if len(found) > 1 and len({os.path.realpath(path) for path in found}) > 1:
            raise AmbiguousMediaError(
                f"{written!r} matches {len(found)} files: {', '.join(sorted(found)[:5])}. "
                "Write its path with the extension, remove one, or name the right folder with --media."
            )
        if found:
            return found[0]
        if served or is_link(written):
            return f"{self._direct[-1]}/{name.rpartition('/')[2]}"
        return expected[0 if "/" in name else -1]

    def _look_up(self, name: str, split: str | None) -> list[str]:
        *parents, last = folded(os.path.normpath(name)).split("/")
        # A path from another machine, or into a folder that --media replaces, may have more parents than ours.
        moved = self._media_given or bool(re.match(r"/|[A-Za-z]:/", name))
        ranked = defaultdict(list)
        for path, its_parents, depth in self._candidates(last, parents):
            shared = _shared_ending(parents, its_parents)
            if shared == len(parents) or (moved and (shared or depth == 0)):
                its_splits = {split_within(parent) for parent in its_parents} - {None}
                other_split = bool(split and its_splits and split not in its_splits)
                file_name = path.rpartition(os.sep)[2]
                respelt = name.rpartition("/")[2] not in (file_name, without_media_suffix(file_name))
                ranked[-shared, other_split, respelt, depth].append(path)
        return ranked[min(ranked)] if ranked else []

    def _candidates(self, name: str, parents: list[str]) -> list[_Place]:
        if not self._seen:
            for depth, root in enumerate(self._roots):
                self._add(str(root), (), depth)
        if parents and (named := self._passed_over.pop(parents[0], None)):
            self._add(named, (parents[0],), 1)
        if not parents:
            return self._index.get(name, [])
        # Thousands of folders may each hold a `front.jpg`.
        return list(dict.fromkeys(self._index.get(f"{parents[-1]}/{name}", []) + self._index.get(f"/{name}", [])))

    def _add(self, folder: str, parents: tuple[str, ...], depth: int) -> None:
        """Indexes each entry as `name`, as `parent/name` and, if it is at the top, as `/name`."""
        prefixes = ["", *(f"{parent}/" for parent in parents[-1:]), *(["/"] if depth == 0 else [])]
        for entry in visible_entries(folder, self._seen):
            name, is_folder = folded(readable_name(entry.name)), entry.is_dir()
            if is_folder or has_media_suffix(name):
                place = _Place(entry.path, parents, depth)
                for key in {name, without_media_suffix(name), _as_uploaded(name)}:
                    for prefix in prefixes:
                        self._index[prefix + key].append(place)
            if not is_folder:
                continue
            for_media = bool(_MEDIA_FOLDER.fullmatch(name))
            if for_media or parents or self._search_all:
                as_near = for_media and not self._media_given
                self._add(entry.path, (*parents, name), depth + (not as_near))
            else:
                self._passed_over.setdefault(name, entry.path)


def locate_media(parts: list[Annotations], media: Path | None, data_folder: Path | None, *, strict: bool) -> None:
    """Gives each item the path of its file. If `strict`, the files are about to be read, and doubts are errors."""
    searches = {part.folder: MediaSearch(part.folder, media, data_folder) for part in parts}
    for part in parts:
        _locate(part, searches[part.folder], strict)
        if strict:
            _unpack_missing(part)
    files = (item.file for part in parts for item in part.items)
    if strict and not any(is_locator(file) or os.path.exists(file) for file in files):  # noqa: PTH110
        _refuse_other_file_column(parts[0], searches[parts[0].folder])


def _locate(part: Annotations, search: MediaSearch, strict: bool) -> None:
    for item in part.items:
        if is_locator(item.file):
            continue
        try:
            item.file = search.find(item.file, item.split)
            if strict and item.views:
                item.file = folder_of_views([search.find(view, item.split) for view in item.views])
            if strict:
                item.file = storable_path(item.file)
        except AmbiguousMediaError as error:
            if strict:
                raise ValueError(f"{part.source}: {error}") from None
            item.file = str(part.folder / item.file)
        except ValueError as error:
            raise ValueError(f"{part.source}: {item.file!a:.200} cannot be used as a path: {error}.") from None


def _refuse_other_file_column(part: Annotations, search: MediaSearch) -> None:
    """None of the files exists. In WebVid, the column of links names none, and that of ids names them all."""
    found: Counter[str] = Counter()
    for column, cell in (pair for row in part.first_rows for pair in row.items()):
        with suppress(ValueError, OSError):  # Most cells are no paths.
            if isinstance(cell, str | int) and Path(search.find(str(cell), None)).is_file():
                found[column] += 1
    if found:
        column = max(found, key=found.__getitem__)
        raise ValueError(
            f"{part.source}: the files in the column {part.columns['file'][0]!r} are missing, but those in {column!r} "
            f"exist. Add --file-column {shlex.quote(column)}."
        )


def visible_entries(folder: str, seen: set[str]) -> list[os.DirEntry[str]]:
    """In name order. `seen` stops a loop of links."""
    real = os.path.realpath(folder)
    if real in seen:
        return []
    seen.add(real)
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "~$"))]
    except PermissionError:
        return []
    return sorted(visible, key=lambda entry: entry.name)


def real_paths(files: Iterable[str]) -> list[str]:
    """As `os.path.realpath`, which would follow each folder's links again for every file in it."""
    real_folder = cache(os.path.realpath)

    def real(file: str) -> str:
        folder, name = os.path.split(file)
        is_plain = name not in ("", ".", "..") and not os.path.islink(file)  # noqa: PTH114
        return os.path.join(real_folder(folder), name) if is_plain else os.path.realpath(file)  # noqa: PTH118

    return list(map(real, files))


def by_products(folder: object, names: list[str], tells: bool = True) -> set[str]:
    """Those of a folder's media files that are no inputs of their own."""
    stills = {without_media_suffix(name) for name in names if name.lower().endswith((".jpg", ".jpeg", ".heic"))}
    kinds = {
        "thumbnails, masks or deleted files": list(filter(is_by_product, names)),
        "clips of Live Photos": [name for name in names if name[-4:].lower() == ".mov" and name[:-4] in stills],
    }
    for kind, found in kinds.items():
        if found and tells:
            logger.info("%s: passed over %d %s, such as %s.", folder, len(found), kind, some(found[:1]))
    return {name for found in kinds.values() for name in found}


def readable_name(name: str) -> str:
    """A name from the file system, whose bytes Python leaves undecoded if they do not fit the locale."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def storable_path(path: str) -> str:
    """Arrow cannot hold a path with undecoded bytes, so such a file is reached by a link in the cache."""
    if path.isascii() or readable_name(path) == path:
        return path
    suffix = Path(path).suffix if has_media_suffix(path) else ""
    digest = xxhash.xxh3_128_hexdigest(path.encode("utf-8", "surrogateescape"))
    link = cache_root().absolute() / "links" / (digest + suffix)
    link.parent.mkdir(parents=True, exist_ok=True)
    new_link(link, path)
    return str(link)


def _as_uploaded(name: str) -> str:
    """Label Studio stores `IMG (1).jpg` as `IMG_1.jpg`. The `?` keeps any other name from matching this key."""
    return "?" + re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


def _shared_ending(first: list[str], second: tuple[str, ...]) -> int:
    return len(os.path.commonprefix([first[::-1], list(second[::-1])]))  # noqa: RUF071 (they are lists)


def _unpack_missing(part: Annotations) -> None:
    """Those of the items' files that only an archive holds go to the cache, under the digest of their content."""
    archives = sorted(filter(zipfile.is_zipfile, part.folder.glob("*.zip")))
    missing = [item for item in part.items if archives and not is_link(item.id) and not Path(item.file).exists()]
    if not missing:
        return
    found: dict[str, Path] = {}
    for path in archives:
        for name in _unpack(path, missing):
            if found.setdefault(name, path) != path:
                raise ValueError(f"{name} is in both {found[name]} and {path}. Unpack the right one.")


def _unpack(path: Path, missing: list[Item]) -> list[str]:
    with unpacking(path), zipfile.ZipFile(path) as archive:
        by_name = defaultdict(list)
        for member in archive.infolist():
            if has_media_suffix(member.filename) and not member.filename.startswith("__MACOSX"):
                by_name[base_name(member.filename)].append(member)
        wanted = []
        for item in missing:
            ending = "/" + item.id.replace("\\", "/").removeprefix("./")
            alike = [one for one in by_name[base_name(item.id)] if f"/{path.stem}/{one.filename}".endswith(ending)]
            members = [one for one in alike if f"/{one.filename}" == ending] or alike
            if len(members) > 1:
                raise ValueError(f"{item.id} matches {len(members)} files in {path}. Write its whole path there.")
            wanted += [(item, member) for member in members]
        sizes = [member.file_size for _, member in wanted]
        require_within_limits(path, path.stat().st_size, max(sizes, default=0), sum(sizes))
        for item, member in wanted:
            with archive.open(member) as stream:
                item.file = stored_media(stream.read(member.file_size), member.filename).path
    return [item.id for item, _ in wanted]
