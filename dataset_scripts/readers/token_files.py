"""Files with a name and a caption on each line: those of Flickr, TGIF and MSVD."""

import logging
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import xxhash

from dataset_scripts.readers.format import TGIF, AnnotationFile, Format, credit_for
from dataset_scripts.readers.items import Annotations, Item
from dataset_scripts.readers.rows import read_rows
from dataset_scripts.tables.names import has_media_suffix, plain
from dataset_scripts.tables.table import cell_text, checked_caption
from dataset_scripts.tables.text_files import is_json

logger = logging.getLogger(__name__)

# The name is one word, or ends in an extension: a table's row whose caption holds "#1" is neither.
_LINE = re.compile(
    r"[ \t]*+(?P<name>[^\s,;|#]{1,300}|[^\t]{1,300}?\.\w{3,4})(?:#[A-Za-z]+)?#\d+(?:\s(?P<caption>.*)|$)"
)
_UNNUMBERED_LINE = re.compile(r" *+(?P<name>[^\s,;|#]{1,300}\.\w{3,4}):?(?: ++(?P<caption>[^\t,;|][^\t]*+)?)?$")
_SEPARATOR = re.compile(r"\A(?:[-=]>|--|[-–—:=→])(?:\s+|\Z)")

_OTHER_PLACES = ("*.gif", "images/*.gif", "videos/*.gif")
_TGIF_LINE = re.compile(
    r" *+(?P<name>https?://[^\s?]++(?<=\.gif)(?:\?\S*+)?)(?:\s++(?P<caption>[^\t]*+))?\s*+$", re.IGNORECASE
)

_MSVD_COLUMNS = ("videoid", "start", "end", "language", "description")


class TokenFile(Format):
    """Flickr's: `name.jpg#0` or `name.jpg#zhc#0`, a tab or a space, and a caption."""

    name = "token file"
    line, form = _LINE, "name.jpg#0, a tab and a caption"
    needs_captions = False

    def recognises(self, file: AnnotationFile) -> bool:
        """Whether most of the first lines match."""
        lines = [line for line in file.start.split("\n") if line.strip()][:20]
        in_columns = sum(line.strip().count("\t") > 1 for line in lines) > len(lines) / 2
        if in_columns or is_json(file.start) or file.options.named_columns:
            return False
        matches = list(filter(None, map(self.line.match, lines)))
        sure = [match for match in matches if has_media_suffix(match["name"].partition("?")[0])]
        if not matches or (self.needs_captions and not any(match["caption"] for match in sure)):
            return False
        return len(sure) >= len(lines) / 2 or len(matches) > 0.8 * len(lines)

    def items(self, file: AnnotationFile) -> list[Item]:
        captions: dict[str, list[str]] = {}
        for number, line in enumerate(file.text().split("\n"), start=1):
            try:
                if match := self.line.match(line):
                    texts = captions.setdefault(match["name"], [])
                    if caption := _unquoted((match["caption"] or "").strip()):
                        texts.append(checked_caption(caption))
                elif line.strip() and not (line.startswith("#") or (not captions and _is_heading(line))):
                    raise ValueError(f"expected {self.form}, but found {line!r:.80}; correct or remove the line")
            except ValueError as error:
                raise ValueError(f"{file.path}, line {number}: {error}.") from None
        return [Item(name, name, texts) for name, texts in _without_separator(captions, file.path).items()]


class UnnumberedTokenFile(TokenFile):
    line, form = _UNNUMBERED_LINE, "name.jpg, a space and a caption"
    needs_captions = True  # Without any, it is a list of names.
    outranks_tables = False


def _without_separator(captions: dict[str, list[str]], path: Path) -> dict[str, list[str]]:
    """`a.jpg - A dog`: a mark that begins most captions stands between the name and the caption."""
    every = [text for texts in captions.values() for text in texts]
    marks = [found[0].strip() for text in every if (found := _SEPARATOR.match(text))]
    if len(marks) <= len(every) / 2:
        return captions
    logger.info("%s: taking the %r after each name for a separator.", path, marks[0])
    bare = {name: [_SEPARATOR.sub("", text) for text in texts] for name, texts in captions.items()}
    return {name: list(filter(None, texts)) for name, texts in bare.items()}


def _unquoted(caption: str) -> str:
    """These formats have no quoting, but a spreadsheet adds it to text that holds a quote or a comma."""
    if re.fullmatch(r'"(?:[^"]|"")*+"', caption) and re.search('[",]', caption[1:-1]):
        return caption[1:-1].replace('""', '"').strip()
    return caption


def _is_heading(line: str) -> bool:
    return not re.search(r"#\d|://|\w\.\w{3,4}\s", line)


class TgifTable(TokenFile):
    name = "TGIF table"
    line, form = _TGIF_LINE, "a link to a GIF, a tab and a caption"

    def find(self, folder: Path, files: list[AnnotationFile]) -> list[AnnotationFile]:
        tables = super().find(folder, files)
        # The release also holds a model's outputs, in the same format.
        return [file for file in tables if file.path.name.startswith("tgif-v")] or tables

    def read(self, file: AnnotationFile) -> Annotations:
        part = super().read(file)
        names = _gif_names([item.id for item in part.items])
        lie_nearby = not (part.folder / "gifs").is_dir() and any(any(part.folder.glob(at)) for at in _OTHER_PLACES)
        folder = "" if file.options.media or lie_nearby else "gifs/"
        for item in part.items:
            item.file = folder + names[item.id]
        if "tgif" in file.path.name.lower() or all(".media.tumblr.com/" in link for link in names):
            part.credit = TGIF
        return part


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


class MsvdCorpus(Format):
    """`video_corpus.csv`, in many languages. A clip is named by its YouTube id, start and end: `mv89psg6zh4_33_46`."""

    name = "MSVD corpus"

    def recognises(self, file: AnnotationFile) -> bool:
        is_likely = all(name in plain(file.start) for name in _MSVD_COLUMNS)
        return is_likely and set(_MSVD_COLUMNS) <= set(map(plain, file.table.columns))

    def read(self, file: AnnotationFile) -> Annotations:
        named = {plain(column): column for column in file.table.columns}
        rows = [
            {**row, "clip": _clip_name([row.get(named[name]) for name in _MSVD_COLUMNS[:3]])} for row in file.table.rows
        ]
        table = replace(file.table, columns=["clip", *file.table.columns], rows=rows)
        language = file.options.data_config or "English"
        options = replace(file.options, file_column="clip", caption_column=named["description"], data_config=language)
        return replace(read_rows(table, options, file.path.parent), format=self.name, credit=credit_for("msvd"))


def _clip_name(cells: list) -> str:
    """pandas writes the seconds as 33.0 once a row lacks them."""
    return "_".join(cell_text(cell).removesuffix(".0") for cell in cells)


class MsvdDescriptions(TokenFile):
    """`AllVideoDescriptions.txt`, which is English."""

    name = "MSVD descriptions"
    line = re.compile(r" *+(?P<name>[\w-]{11}_\d+_\d+)(?:[ \xa0]++(?P<caption>.*))?$", re.ASCII)
    form = "a clip's name, a space and a caption"
    outranks_tables = False

    def recognises(self, file: AnnotationFile) -> bool:
        lines = [line for line in file.start.split("\n")[:50] if line.strip() and not line.startswith("#")]
        worded = [match for match in map(self.line.match, lines) if match and match["caption"]]
        return len(worded) > len(lines) / 2
