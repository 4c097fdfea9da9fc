"""The cells of an Excel or OpenDocument sheet, as text."""

import zipfile
from collections.abc import Collection
from pathlib import Path

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from dataset_scripts.headers import NumberedRows, find_header
from dataset_scripts.names import some
from dataset_scripts.tables import cell_text

MAX_WORKBOOK_BYTES = 1 << 30


def read_sheet(path: Path, sheet: str | None, expected: Collection[str]) -> tuple[str, NumberedRows]:
    """The name and rows of the sheet asked for, or of the only one that holds captions."""
    try:
        _check_size(path)
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        if sheet is not None and sheet not in book.sheet_names:
            raise ValueError(f"{path} has no sheet {sheet!r}. Its sheets are: {some(book.sheet_names, 30)}.")
        visible = [entry.name for entry in book.sheets_metadata if entry.visible == SheetVisibleEnum.Visible]
        sheets = {name: _rows(book.get_sheet_by_name(name)) for name in (visible if sheet is None else [sheet])}
    except (CalamineError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{path} cannot be read as a workbook ({error}). Unpack it if it is an archive; otherwise save it again."
        ) from None
    known = {name: find_header([row for _, row in rows], expected)[1] for name, rows in sheets.items() if rows}
    best = [name for name in known if known[name] == max(known.values())]
    if not best:
        raise ValueError(f"{path} has no cells. It needs a column of file names and a column of captions.")
    if len(best) > 1:
        raise ValueError(
            f"{path} has several sheets that may hold the captions: {some(best, 30)}. Choose with --sheet."
        )
    return best[0], sheets[best[0]]


def _check_size(path: Path) -> None:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist() if entry.filename.endswith(".xml"))
        if size > MAX_WORKBOOK_BYTES:
            raise ValueError(f"{path} unpacks to more than the limit of {MAX_WORKBOOK_BYTES:,} bytes. Save it as CSV.")


def _rows(sheet: CalamineSheet) -> NumberedRows:
    grid = [[cell_text(cell) for cell in row] for row in sheet.to_python(skip_empty_area=False)]
    # A file name merged down beside its captions belongs to each of those rows.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in grid[top + 1 : bottom + 1]:
            if left < len(row) and any(row):
                row[left] = grid[top][left]
    return [(number, row) for number, row in enumerate(grid, start=1) if any(row)]
