"""A text file beside each picture or clip, with a caption on each line."""

from collections.abc import Container, Iterator
from pathlib import Path

from dataset_scripts.readers.items import Item, Part, ReadOptions
from dataset_scripts.readers.media_search import readable_name, visible_entries
from dataset_scripts.tables.names import has_media_suffix, split_named, without_media_suffix
from dataset_scripts.tables.table import checked_caption
from dataset_scripts.tables.text_files import read_text

_SUFFIXES = (".txt", ".TXT", ".caption")


def caption_files(name: str, names: Container[str]) -> list[str]:
    """Those of `names` that caption the file `name`: `a.jpg.txt`, or else `a.txt`."""
    for stem in (name, without_media_suffix(name)):
        if found := [stem + suffix for suffix in _SUFFIXES if stem + suffix in names]:
            return found
    return []


def read_sidecars(folder: Path, options: ReadOptions) -> Part | None:
    """None if no media file has a text file."""
    pairs = list(_walk(folder, set()))
    if not any(texts for _, texts in pairs):
        return None
    items = []
    owners: dict[Path, Path] = {}
    for media, texts in pairs:
        relative = media.relative_to(folder)
        split = next(filter(None, map(split_named, relative.parts[:-1])), None)
        item = Item(readable_name(relative.as_posix()), str(media), [], split)
        for text in texts:
            if owners.setdefault(text, media) != media:
                raise ValueError(f"{text} matches 2 files: {owners[text]}, {media}. Rename or remove one.")
            lines = read_text(text, options.encoding).split("\n")
            try:
                item.captions += [checked_caption(line.strip()) for line in lines if line.strip()]
            except ValueError as error:
                raise ValueError(f"{text}: {error}.") from None
        items.append(item)
    return Part(str(folder), "text file beside each media file", folder, items)


def _walk(folder: Path, seen: set[str]) -> Iterator[tuple[Path, list[Path]]]:
    entries = visible_entries(str(folder), seen)
    names = {entry.name for entry in entries}
    for entry in entries:
        texts = [folder / name for name in caption_files(entry.name, names)]
        if entry.is_dir():
            inside = list(_walk(Path(entry.path), seen))
            is_frames = texts and inside and not any(its_texts for _, its_texts in inside)
            yield from [(Path(entry.path), texts)] if is_frames and not is_collection(entry.name) else inside
        elif has_media_suffix(entry.name):
            yield Path(entry.path), texts


def is_collection(name: str) -> bool:
    """`train.txt` beside `train/` lists its pictures; it is not a clip's caption."""
    return bool(split_named(name)) or name.lower() == "images"
