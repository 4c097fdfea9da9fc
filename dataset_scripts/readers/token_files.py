"""Flickr's token files: `name.jpg#0` or `name.jpg#zhc#0`, a tab or a space, and a caption."""

import re
from collections.abc import Iterator
from pathlib import Path

from dataset_scripts.items import Item, Part, ReadOptions, checked_caption
from dataset_scripts.text_files import read_text

# The name is one word, or ends in an extension: a table's row whose caption holds "#1" is neither.
LINE = re.compile(r"[ \t]*+(?P<name>[^\s,;|#]{1,300}|[^\t]{1,300}?\.\w{3,4})(?:#[A-Za-z]+)?#\d+(?:\s(?P<caption>.*)|$)")
UNNUMBERED_LINE = re.compile(r" *+(?P<name>[^\s,;|#]{1,300}\.\w{3,4})(?: ++(?P<caption>[^\t,;|][^\t]*+)?)?$")


def read_token_file(path: Path, options: ReadOptions, *, numbered: bool) -> Part:
    pattern, form = (LINE, "name.jpg#0, a tab") if numbered else (UNNUMBERED_LINE, "name.jpg, a space")
    captions = read_named_lines(path, options, pattern, f"{form} and a caption")
    return Part(str(path), "token file", path.parent, [Item(name, name, texts) for name, texts in captions.items()])


def read_named_lines(path: Path, options: ReadOptions, pattern: re.Pattern[str], form: str) -> dict[str, list[str]]:
    """The captions of each name, from lines that match `pattern`."""
    captions: dict[str, list[str]] = {}
    for number, line in _lines(read_text(path, options.encoding)):
        try:
            if match := pattern.match(line):
                texts = captions.setdefault(match["name"], [])
                if caption := _unquoted((match["caption"] or "").strip()):
                    texts.append(checked_caption(caption))
            elif not (line.startswith("#") or (not captions and _is_heading(line))):
                raise ValueError(f"expected {form}, but found {line!r:.80}; correct or remove the line")
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}.") from None
    return captions


def _unquoted(caption: str) -> str:
    """These formats have no quoting, but a spreadsheet adds it to text that holds a quote or a comma."""
    if re.fullmatch(r'"(?:[^"]|"")*+"', caption) and re.search('[",]', caption[1:-1]):
        return caption[1:-1].replace('""', '"').strip()
    return caption


def _is_heading(line: str) -> bool:
    return not re.search(r"#\d|://|\w\.\w{3,4}\s", line)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip())
