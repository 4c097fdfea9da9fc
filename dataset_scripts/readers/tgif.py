"""TGIF's table: a link to a GIF, a tab and a caption."""

import re
from collections import Counter
from pathlib import Path

import xxhash

from dataset_scripts.readers import credits
from dataset_scripts.readers.format import AnnotationFile, Format
from dataset_scripts.readers.items import Credit, Item, Part
from dataset_scripts.readers.token_files import read_named_lines

_OTHER_PLACES = ("*.gif", "images/*.gif", "videos/*.gif")
_LINE = re.compile(
    r" *+(?P<name>https?://[^\s?]++(?<=\.gif)(?:\?\S*+)?)(?:\s++(?P<caption>[^\t]*+))?\s*+$", re.IGNORECASE
)


class TgifTable(Format):
    name = "TGIF table"

    def recognises(self, file: AnnotationFile) -> bool:
        return file.has_named_lines(_LINE)

    def find(self, folder: Path, files: list[AnnotationFile]) -> list[AnnotationFile]:
        tables = super().find(folder, files)
        # The release also holds a model's outputs, in the same format.
        return [file for file in tables if file.path.name.startswith("tgif-v")] or tables

    def read(self, file: AnnotationFile) -> Part:
        path, captions = file.path, read_named_lines(file, _LINE, "a link to a GIF, a tab and a caption")
        lie_nearby = not (path.parent / "gifs").is_dir() and any(any(path.parent.glob(at)) for at in _OTHER_PLACES)
        folder = "" if file.options.media or lie_nearby else "gifs/"
        items = [Item(link, folder + name, captions[link]) for link, name in _gif_names(list(captions)).items()]
        is_tgif = "tgif" in path.name.lower() or all(".media.tumblr.com/" in link for link in captions)
        return Part(str(path), self.name, path.parent, items, credit=credits.TGIF if is_tgif else Credit())


def link_of(item: Item) -> str:
    """A link that is listed in two splits has its split before it in one of its ids."""
    return item.id.removeprefix(f"{item.split}/")


def _gif_names(links: list[str]) -> dict[str, str]:
    """Each link's file name: its last part, as `wget` would save it, unless that is shared or unsafe."""
    names = {link: link.partition("?")[0].rpartition("/")[2] for link in links}
    uses = Counter(name.lower() for name in names.values())
    for link, name in names.items():
        if uses[name.lower()] > 1 or not re.fullmatch(r"\w[\w.-]{0,150}\.gif", name, re.ASCII | re.IGNORECASE):
            names[link] = xxhash.xxh3_64_hexdigest(link.encode("utf-8")) + ".gif"
    return names
