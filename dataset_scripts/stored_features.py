"""Features that were computed elsewhere: their files, which input has which, and their faults.

`--features` takes a folder with `ID.npy` or `ID.npz` for each input; an `.npz` or HDF5 file with `ids` and `features`,
or with an array for each id; or the bottom-up attention `.tsv` of Anderson et al. A column `features` of the data needs
no flag. No file is loaded whole, and pickles never.

An input is one vector or many, up to 2**24 numbers. Rows of zeros at its end are padding. It is found by its id or file
name, then without the extension, folders and case, then by its number. Inputs that are missing, are not finite or
differ in width are named before training. A model cannot tell that features of the right width come from another
extractor.
"""

import base64
import json
import os
import re
import shutil
import struct
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from caption_common.atomic import new_file
from caption_common.progress import progress_bar
from dataset_scripts.cache import Memory, cache_root, file_stamp
from dataset_scripts.readers.items import Item
from dataset_scripts.schema import Locator, parse_locator
from dataset_scripts.tables.names import absolute_path, base_name, some, split_within, stem_of
from dataset_scripts.tables.table import cell_text
from modeling_captioning.media import (
    FEATURE_NAMES,
    MAX_NUMBERS,
    MediaError,
    as_vectors,
    naming,
    read_array,
    read_array_file,
    read_header,
)
from modeling_captioning.media_pictures import Refusal

_ID_NAMES = ("ids", "id", "image_ids", "image_id", "video_ids", "video_id")
_LONGEST_TSV_LINE = 8 * MAX_NUMBERS
_ZIP_HEADER = struct.Struct("<26xHH")  # Ends with the lengths of the name and the extra field, which follow it.

_NUMBERED = re.compile(r"\A(?:coco_[a-z]+\d{4}_)?0*(\d+)\Z", re.ASCII)


class FeatureFile:
    """`entries` pairs each id with whatever `read` needs to find its array."""

    def __init__(self, entries: Iterable[tuple[Any, Any]], read: Callable[[Any], Any]) -> None:
        self._entries, self._read = entries, read

    @cached_property
    def places(self) -> dict[str, list[Any]]:
        places: dict[str, list[Any]] = {}
        for name, place in self._entries:
            text = name.decode("utf-8-sig", "replace") if isinstance(name, bytes) else name
            places.setdefault(cell_text(text), []).append(place)
        return places

    def __getitem__(self, name: str) -> Any:
        places = self.places.get(name, [])
        if len(places) > 1:
            raise Refusal(f"the file has {len(places)} entries for this id; keep one")
        if not places:
            raise Refusal("the file has no features for this id; add them, or give another --features as well")
        return self._read(places[0])


def open_features(path: Path) -> FeatureFile:
    # A data loader's workers must not share an open file's position.
    return _open(path, file_stamp(str(path)), os.getpid())


@lru_cache(maxsize=256)
def _open(path: Path, stamp: str, _process: int) -> FeatureFile:
    # The bottom-up release numbers its parts: name.tsv.0, name.tsv.1.
    suffix = (path.with_suffix("") if path.suffix[1:].isdigit() else path).suffix.lower()
    if suffix in (".pkl", ".pickle", ".p", ".pt", ".pth"):
        raise Refusal("it is a pickle, which could run code when loaded; use np.savez(path, ids=..., features=...)")
    if suffix == ".npz":
        return _open_npz(path, stamp)
    if suffix == ".tsv":
        return _open_tsv(path, stamp)
    if suffix in (".h5", ".hdf5", ".hdf"):
        return _open_hdf5(path)
    raise Refusal("give a folder of ID.npy or ID.npz, an .npz with `ids` and `features`, HDF5, or bottom-up TSV")


def _stacked_names(has: Callable[[str], bool]) -> tuple[str, str] | None:
    """The names of the ids and of the features, in a file that has a row of each for every input."""
    ids, features = (next(filter(has, names), None) for names in (_ID_NAMES, FEATURE_NAMES))
    if bool(ids) != bool(features):
        raise Refusal(f"it has `{ids or features}`, but needs both `ids` and `features`; save them under these names")
    return (ids, features) if ids and features else None


def _stacked(ids: Any, features: Any) -> FeatureFile:
    if len(ids.shape) != 1 or len(features.shape) < 2 or len(ids) != len(features):
        raise Refusal(f"its ids have the shape {ids.shape} and its features {features.shape}; give each id one row")
    return FeatureFile(zip(ids[:].tolist(), range(len(ids)), strict=True), features.__getitem__)


def _open_npz(path: Path, stamp: str) -> FeatureFile:
    archive = zipfile.ZipFile(path)
    members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    if names := _stacked_names(members.__contains__):
        return _stacked(*(_mapped(path, stamp, archive, members[name]) for name in names))

    def read(member: zipfile.ZipInfo) -> np.ndarray:
        with archive.open(member) as file:
            return read_array(file)

    return FeatureFile(members.items(), read)


def _mapped(path: Path, stamp: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    """NumPy maps no member of an archive. A plain one is mapped where it lies; a compressed one is unpacked once."""
    with archive.open(member) as file:
        shape, is_fortran, dtype = read_header(file)
        start = file.tell()
    if member.compress_type == zipfile.ZIP_STORED:
        with path.open("rb") as file:
            file.seek(member.header_offset)
            start += member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
    else:
        key = xxhash.xxh3_128_hexdigest(ascii([str(path), stamp, member.filename, member.CRC]).encode())
        path = cache_root() / "unpacked" / f"{key}.npy"
        if not path.is_file() or _crc(path) != member.CRC:
            _unpack(archive, member, path)
    return np.asarray(np.memmap(path, dtype, "r", start, shape, "F" if is_fortran else "C"))


def _crc(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            value = zlib.crc32(block, value)
    return value


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo, target: Path) -> None:
    with new_file(target) as partial:
        if member.file_size > (free := shutil.disk_usage(target.parent).free):
            raise Refusal(
                f"it unpacks to {member.file_size / 1e9:.1f} GB, but {target.parent} has {free / 1e9:.1f} GB free; "
                "save it uncompressed, with np.savez, or set CAPTIONER_CACHE to a folder on a larger disk"
            )
        with archive.open(member) as packed, partial.open("wb") as unpacked:
            shutil.copyfileobj(packed, unpacked)


def _open_hdf5(path: Path) -> FeatureFile:
    import h5py

    file = h5py.File(path, "r", locking=False)
    if names := _stacked_names(lambda name: isinstance(file.get(name), h5py.Dataset)):
        return _stacked(*(file[name] for name in names))
    arrays: list[str] = []
    file.visititems(lambda name, node: arrays.append(name) if isinstance(node, h5py.Dataset) else None)
    # ID/features or ID_features, beside such arrays as ID_boxes; or else plain ID.
    endings = [separator + name for name in FEATURE_NAMES[:-1] for separator in "/_"]
    named = [(name.removesuffix(end), name) for name in arrays for end in endings if name.endswith(end)]
    return FeatureFile(named or zip(arrays, arrays, strict=True), file.__getitem__)


def _open_tsv(path: Path, stamp: str) -> FeatureFile:
    """Anderson et al.'s lines start with the id, and end with the number of boxes, the boxes and the features."""

    def read(offset: int) -> np.ndarray:
        with path.open("rb") as file:
            file.seek(offset)
            *_, count, _, text = file.readline().strip().split(b"\t")
        # Python 3 writes bytes into a table as b'...'.
        content = base64.b64decode(text.removeprefix(b"b'").removesuffix(b"'") if text.endswith(b"'") else text)
        return np.frombuffer(content, "<f4").reshape(int(count), -1)

    with Memory("tsv-lines") as memory:
        if (lines := memory.recall(str(path), stamp)) is None:
            memory.remember(str(path), stamp, lines := json.dumps(_tsv_lines(path)))
    return FeatureFile(json.loads(lines), read)


def _tsv_lines(path: Path) -> list[tuple[str, int]]:
    """Each line's id and offset."""
    lines, size = [], path.stat().st_size
    progress = progress_bar(total=size, desc="Indexing features", unit="B", unit_scale=True, delay=2, leave=False)
    with path.open("rb") as file, progress:
        while line := file.readline(_LONGEST_TSV_LINE):
            cells, offset = line.strip().split(b"\t"), file.tell() - len(line)
            if len(cells) >= 4 and cells[-3].isdigit() and len(line) < _LONGEST_TSV_LINE:
                lines.append((cells[0].decode("utf-8-sig", "replace"), offset))
            elif line.strip() and not (offset == 0 and b"num_boxes" in cells):
                raise Refusal(
                    f"entry {len(lines) + 1} is cut off, or is not bottom-up TSV, which starts with the id and ends "
                    "with num_boxes, boxes and features in base64; copy or export the file again"
                )
            progress.update(len(line))
    return lines


def _bare_name(name: str) -> str:
    return base_name(stem_of(name)).casefold()


def _number(name: str) -> str:
    """COCO_val2014_000000000042.jpg is 42."""
    return _NUMBERED.sub(r"\1", _bare_name(name))


# From the strictest to the most forgiving. The first that finds anything decides.
_SPELLINGS = (str, stem_of, _bare_name, _number)


class FeatureIndex:
    """Finds each input's features by its id."""

    def __init__(self, paths: Sequence[str | os.PathLike[str]]) -> None:
        self.paths = list(dict.fromkeys(map(absolute_path, paths)))
        self.locators = [locator for path in self.paths for locator in _locators_in(path)]
        self._by_spelling: dict[object, dict[str, list[Locator]]] = {}
        self._owners: dict[Locator, tuple[str, bool]] = {}

    def find(self, names: Sequence[str], split: str | None = None) -> Locator:
        """For an input with these names, its id first. Without a match, reading the result says that it is missing."""
        for spelling in _SPELLINGS:
            for name in names:
                if found := self._index(spelling).get(spelling(name)):
                    return self._claim(names[0], self._only(name, found, split), is_exact=spelling is str)
        return Locator(names[0], self.paths[0])

    def locate(self, items: Sequence[Item]) -> None:
        """Makes each item's `file` say where its features are."""
        for item in items:
            item.file = str(self.find([item.id, item.file], item.split))
        if not self._owners:
            raise ValueError(
                f"No id of the data ({some([item.id for item in items], 3)}) is among those of --features "
                f"({some([locator.id for locator in self.locators], 3)}). Name the features of this data, or its "
                "column of ids with --file-column."
            )

    def _index(self, spelling: Callable[[str], str]) -> dict[str, list[Locator]]:
        if spelling not in self._by_spelling:
            index = self._by_spelling[spelling] = defaultdict(list)
            for locator in self.locators:
                index[spelling(locator.id)].append(locator)
        return self._by_spelling[spelling]

    def _only(self, name: str, found: list[Locator], split: str | None) -> Locator:
        if len(found) > 1 and split:
            found = [locator for locator in found if _split_of(locator) == split] or found
        if len(found) > 1:
            places = some([f"{locator.id} in {locator.path}" for locator in found])
            raise ValueError(f"{name!r} matches {len(found)} stored features: {places}. Keep one, or rename them.")
        return found[0]

    def _claim(self, name: str, locator: Locator, is_exact: bool) -> Locator:
        """A forgiving match must not give cats/1.jpg and dogs/1.jpg the same features."""
        owner, was_exact = self._owners.setdefault(locator, (name, is_exact))
        if stem_of(owner) != stem_of(name) and not (is_exact and was_exact):
            raise ValueError(
                f"{owner!r} and {name!r} both match the features {locator.id!r} in {locator.path}. Store each "
                "input's features under its whole id."
            )
        return locator


def _split_of(locator: Locator) -> str | None:
    return split_within(locator.path.parent.name if locator.is_own_file else locator.path.name)


def _locators_in(path: Path) -> list[Locator]:
    with naming(f"--features {path}"):
        found = list(_array_files(path)) if path.is_dir() else [Locator(n, path) for n in open_features(path).places]
    if not found:
        raise ValueError(f"--features {path} holds no features. A folder needs an ID.npy or ID.npz for each input.")
    return found


def _array_files(folder: Path) -> Iterator[Locator]:
    for file in sorted(folder.rglob("*.[nN][pP][yYzZ]")):
        relative = file.relative_to(folder)
        if not any(part.startswith((".", "__MACOSX")) for part in relative.parts):
            yield Locator(relative.with_suffix("").as_posix(), file, is_own_file=True)


class Summary(NamedTuple):
    digest: str
    regions: int
    width: int


def read_features(file: str) -> np.ndarray:
    """(regions, channels), without padding."""
    name, path, is_own_file = parse_locator(file)
    with naming(file):
        if is_own_file:
            return as_vectors(read_array_file(path))
        if path.is_dir():
            raise Refusal("the folder has no .npy or .npz file for this id; add one")
        return as_vectors(open_features(path)[name])


def summarise(files: Sequence[str]) -> dict[str, Summary | MediaError]:
    """Features are read again only once their file changes."""
    summaries: dict[str, Summary | MediaError] = {}
    with Memory("stored-features") as memory:
        for file in progress_bar(files, desc="Checking features", unit="input", delay=2, mininterval=1, leave=False):
            try:
                summaries[file] = _summary(file, memory)
            except MediaError as error:
                summaries[file] = MediaError(file, error.reason)  # Without the traceback, which holds the array.
    return summaries


def _summary(file: str, memory: Memory) -> Summary:
    with naming(file):
        status = parse_locator(file).path.stat()
    stamp = f"{status.st_size}:{status.st_mtime_ns}"
    if known := memory.recall(file, stamp):
        digest, regions, width = known.split()
        return Summary(digest, int(regions), int(width))
    vectors = read_features(file)
    summary = Summary(xxhash.xxh3_128_hexdigest(vectors.tobytes()), *vectors.shape)
    memory.remember(file, stamp, " ".join(map(str, summary)))
    return summary


def feature_digests(files: Sequence[str]) -> list[str]:
    summaries, digests = summarise(files), []
    for file in files:
        if isinstance(summary := summaries[file], MediaError):
            raise summary
        digests.append(summary.digest)
    return digests


def feature_faults(files: Sequence[str]) -> dict[str, str]:
    """The reason for each input that is missing, unreadable, not finite, or of another width than most."""
    summaries = summarise(files)
    widths = Counter(summary.width for summary in summaries.values() if isinstance(summary, Summary))
    usual = widths.most_common(1)[0][0] if widths else None
    faults = {}
    for file, summary in summaries.items():
        if isinstance(summary, MediaError):
            faults[file] = summary.reason
        elif summary.width != usual:
            faults[file] = f"its features are {summary.width} wide, but most are {usual}; compute them all alike"
    return faults
