"""Notices captions that are each of a stretch of a video. Read as they are, they would be references for all of it."""

import mimetypes
import re

from dataset_scripts.readers.guessing import matching, mostly
from dataset_scripts.tables.table import Table

_START = re.compile(r"(clip|segment|time)?(start|begin)(time|timestamp|frame|s|sec|seconds|ms)?")
_END = re.compile(r"(clip|segment|time)?(end|stop|duration)(time|timestamp|frame|s|sec|seconds|ms)?")
_SPANS = re.compile(r"(time)?(stamp|segment|span)s?")
_TIMES = re.compile(r"([\[\]()\d\s:.,'\"]|[eE][+-]?\d)+")  # A date has other marks.
_SEVERAL_SPANS = re.compile(r"[\])],?\s*[\[(]")


def refuse_segments(table: Table, file_column: str) -> None:
    """One stretch for each file is fine: such tables say where a clip was cut from."""

    def of_times(pattern: re.Pattern[str]) -> list[str]:
        named = matching(table.columns, pattern)
        return [column for column in named if mostly(table, column, lambda cell: bool(_TIMES.fullmatch(str(cell))))]

    starts, ends = of_times(_START), of_times(_END)
    spans = [column for column in of_times(_SPANS) if mostly(table, column, lambda cell: str(cell)[0] in "[(")]
    columns = [starts[0], ends[0]] if starts and ends else spans[:1]
    first_times: dict[str, str] = {}
    for row in table.rows if columns else ():
        file, times = str(row.get(file_column)), " ".join(str(row.get(column)) for column in columns)
        has_several = first_times.setdefault(file, times) != times or _SEVERAL_SPANS.search(times)
        if has_several and not str(mimetypes.guess_type(file)[0]).startswith("image/"):
            raise ValueError(
                f"{table.source}: by {' and '.join(map(repr, columns))}, the captions of {file:.200} are of separate "
                "stretches of it, and a clip is read whole. Cut each stretch into a file of its own, and list those."
            )
