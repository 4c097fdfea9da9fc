"""The apostrophe that keeps a spreadsheet from running a cell as a formula, and taking it off again."""

import html
import re

_SIGNS = r"=+\-@＝＋－＠"
# Text that already looks guarded is guarded once more, so that reading it back is exact.
_FORMULA = rf"(?=['\s\"]*[{_SIGNS}])"
# Depending on its locale, a spreadsheet also starts a cell after these, quoted or not.
_CELL_BREAK = r"(?<=[;\t\r\n])"
_GUARD = re.compile(rf"(?:\A|{_CELL_BREAK})'{_FORMULA}")


def text_cell(text: str) -> str:
    return re.sub(rf"(?:\A|{_CELL_BREAK}){_FORMULA}", "'", text)


def html_cell(text: str) -> str:
    """For a program that would show the apostrophe, and puts the cell into a page: the signs become references."""
    return re.sub(
        rf"(?:\A|{_CELL_BREAK})['\s\"{_SIGNS}]+",
        lambda opening: re.sub(f"[{_SIGNS}]", lambda sign: f"&#{ord(sign[0])};", opening[0]),
        html.escape(text, quote=False),
    )


def spaced_cell(text: str) -> str:
    """For a program that would show the apostrophe, and takes plain text: a space stands in for it."""
    return re.sub(rf"(?:\A|{_CELL_BREAK})(?! ){_FORMULA}", " ", text)


def file_cell(file: str) -> str:
    """`./` keeps a spreadsheet from evaluating the name, and the path valid."""
    return re.sub(_CELL_BREAK + _FORMULA, "'", re.sub(rf"\A{_FORMULA}", "./", file))


def unguarded(cell: str) -> str:
    return _GUARD.sub("", cell) if "'" in cell else cell
