"""Decides which column of a table holds what. A name alone is not enough: the cells must agree with it.

Where two readings are plausible, reading stops.

Case, spaces and underscores in a name do not matter. Without a header, the columns are named `1`, `2` and so on. The
captions are in `caption`, `text`, `description` or the like, in all of `caption_1`, `caption_2` and so on, or else in
the only column of phrases. A column with one text in every row is not taken for captions unless you name it.

Every cell is text, so `007` and `NA` stay as they are. A cell may hold a list of captions, such as `["a dog", "a
pet"]`. Object labels are a list, or names separated by `,`, `;` or `|`, with a name for each instance. Spreadsheet
errors such as `#N/A` are left out with a warning. Of several files that one cell of text names, the first is read.
Captions of several stretches of one video are refused: cut each stretch into a file of its own.
"""

import logging
import mimetypes
import re
from dataclasses import dataclass
from typing import Any

from dataset_scripts.readers.items import ReadOptions
from dataset_scripts.readers.marks import mark_column
from dataset_scripts.tables.names import CAPTION_COLUMN, FILE_COLUMN, ID_COLUMN, is_media_name, plain, some, split_named
from dataset_scripts.tables.table import StoredArray, StoredMedia, Table, cell_text, is_phrase, mostly, sample, unpacked

logger = logging.getLogger(__name__)

_MEDIA_ID = re.compile(r"(image|img|photo|video|clip)id")
_OWN_COLUMNS = {"id", "file", "captions"}
_OWN_EXTRAS = {"objects", "group", "context", "attributes"}

_CAPTION_FLAG = "--caption-column"
# What a model said, and what it was asked. `comment` may be a caption, as in Flickr30k, or a remark.
ANSWER_COLUMN = re.compile(r"(model|assistant|gpt)?(response|answer|output|completion)s?")
ASIDE_COLUMN = re.compile(r"(user|system)?(prompt|question|instruction|query|comment|note|remark)s?\d*")
_HANDFUL = 10
_REQUEST = re.compile(r"\?|<image>|\b(describe|caption|description|write|generate)\b", re.IGNORECASE)

EVERY_LANGUAGE = "all"
_LANGUAGE_COLUMNS = ("language", "lang", "locale", "languagecode", "langcode", "captionlanguage", "captionlang")

# Columns that say which stretch of a video a caption is of.
_START = re.compile(r"(clip|segment|time)?(start|begin)(time|timestamp|frame|s|sec|seconds|ms)?")
_END = re.compile(r"(clip|segment|time)?(end|stop|duration)(time|timestamp|frame|s|sec|seconds|ms)?")
_SPANS = re.compile(r"(time)?(stamp|segment|span)s?")
_TIMES = re.compile(r"([\[\]()\d\s:.,'\"]|[eE][+-]?\d)+")  # A date has other marks.
_SEVERAL_SPANS = re.compile(r"[\])],?\s*[\[(]")


@dataclass
class Columns:
    file: str
    captions: list[str]
    id: str | None
    split: str | None
    group: str | None
    objects: str | None
    context: dict[str, str]  # The column of each fact, by the name that the user gave it.

    def by_role(self) -> dict[str, list[str]]:
        roles = vars(self).items()
        return {role: [names] if isinstance(names, str) else list(names) for role, names in roles if names}


def choose_columns(table: Table, options: ReadOptions) -> Columns:
    group = _named(table, options.group_column, "--group-column")
    objects = _named(table, options.objects_column, "--objects-column")
    split = _named(table, options.split_column, "--split-column")
    file = _named(table, options.file_column, "--file-column")
    captions = [_named_column(table, name, _CAPTION_FLAG) for name in options.caption_columns]
    is_own = _OWN_COLUMNS <= set(table.columns) <= _OWN_COLUMNS | _OWN_EXTRAS and table.format == "datasets"
    if is_own and isinstance(facts := table.rows[0].get("context"), dict):
        context, taken = {name: name for name in facts}, ["context"]
    else:
        context = {name: _named_column(table, name, "--context-column") for name in options.context_columns}
        taken = list(context.values())
        if both := set(taken) & set(captions):
            raise ValueError(f"{min(both)!r} holds the captions, so it cannot be a --context-column too.")
    free = [column for column in table.columns if column not in (objects, split, file, *captions, *taken)]
    if options.split_column is None:
        split = _split_column(table, [column for column in free if column != group])
    if options.objects_column is None:
        objects = next((column for column in free if plain(column) in ("objects", "objectlabels")), None)
    file = file or _file_column(table, [column for column in free if column not in (split, objects)])
    free = [column for column in free if column not in (file, split, objects)]
    captions = captions or caption_columns(table, [column for column in free if column != group], file)
    _refuse_segments(table, file)
    id_column = None
    if is_own:  # Rows that load_captions gave come back unchanged.
        id_column = "id"
        if options.group_column is None and "group" in free:
            group = "group"
    elif mostly(table, file, _is_several):
        names = [column for column in free if _is_plain(table, column)]
        ids = [name for name in matching(names, ID_COLUMN) if _names_one_input(table, name, file)]
        id_column = min(ids, default=None)
    elif _holds_media(table, file):
        id_column = id_column_for(table, file, free)
    return Columns(file, captions, id_column, split, group, objects, context)


def id_column_for(table: Table, embedded: str, free: list[str]) -> str | None:
    """The column that names the inputs which another column holds."""
    names = [column for column in free if _is_plain(table, column)]
    found = matching(names, FILE_COLUMN) + matching(names, _MEDIA_ID)
    # A picture comes with a name, and an array does not.
    if mostly(table, embedded, lambda cell: isinstance(cell, StoredArray)):
        found += matching(names, ID_COLUMN)
    return next(iter(found), None)


def files_in(table: Table) -> list[str]:
    """For a table that need have no captions."""
    column = _file_column(table, table.columns)
    return [getattr(row.get(column), "path", None) or str(row.get(column)) for row in table.rows]


def _named(table: Table, name: str | None, flag: str) -> str | None:
    is_off = name == "none" and name not in table.columns and flag != "--file-column"
    if name is None or is_off:
        return None
    return _named_column(table, name, flag)


def _named_column(table: Table, name: str, flag: str) -> str:
    alike = [name] if name in table.columns else [column for column in table.columns if plain(column) == plain(name)]
    if len(alike) != 1:
        raise NoCaptionsError(f"{table.source} has no column {name!r} for {flag}. {_listing(table)}")
    return alike[0]


def _file_column(table: Table, free: list[str]) -> str:
    with_files = [column for column in free if mostly(table, column, _is_file_name)]
    named, ids = matching(free, FILE_COLUMN), matching(free, ID_COLUMN)
    embedded = [column for column in free if _holds_media(table, column)]
    tiers = (
        matching(embedded, FILE_COLUMN),
        embedded,
        [column for column in named if column in with_files],
        [column for column in with_files if not mostly(table, column, _is_link)] if not named else [],
        named,
        with_files,
        matching(free, _MEDIA_ID),
        ids,
        ["1"] if "1" in free and "2" in table.columns else [],
    )
    return only_one(table, next(filter(None, tiers), []), "file names", "--file-column")


def _split_column(table: Table, free: list[str]) -> str | None:
    named = [column for column in free if plain(column) in ("split", "splits", "datasplit", "splitname")]
    by_content = [
        column
        for column in free
        if not CAPTION_COLUMN.fullmatch(plain(column))
        and (cells := sample(table, column))
        and all(isinstance(cell, str) and split_named(cell) for cell in cells)
        # A column of vehicles may say "train" throughout.
        and any(split_named(str(row.get(column))) in ("validation", "test") for row in table.rows)
    ]
    found = named or by_content
    return only_one(table, found, "splits", "--split-column") if found else None


def _holds_media(table: Table, column: str) -> bool:
    return mostly(table, column, lambda cell: isinstance(_first(cell), StoredMedia))


def _is_plain(table: Table, column: str) -> bool:
    return mostly(table, column, lambda cell: isinstance(cell, str | int))


def _is_file_name(cell: Any) -> bool:
    return isinstance(name := _first(cell), str) and is_media_name(name.strip())


def _first(cell: Any) -> Any:
    cell = unpacked(cell)
    return cell[0] if isinstance(cell, list) and cell else cell


def _is_several(cell: Any) -> bool:
    return isinstance(cell := unpacked(cell), list) and len(cell) > 1


def _names_one_input(table: Table, column: str, file_column: str) -> bool:
    """An id that numbers rows would make each caption an input of its own."""
    pairs = {(str(row.get(column)), str(row.get(file_column))) for row in table.rows}
    return len(pairs) == len({name for name, _ in pairs}) == len({files for _, files in pairs})


def _is_link(cell: Any) -> bool:
    return isinstance(cell, str) and "://" in cell


def caption_columns(table: Table, free: list[str], file_column: str | None = None) -> list[str]:
    if {"caption", "score", "candidates"} <= set(free):  # `captioner caption --num-captions` wrote it.
        return ["candidates"]
    marks = mark_column(table)
    free = [column for column in free if column != marks]
    named = matching(free, CAPTION_COLUMN)
    named = [column for column in named if sample(table, column)] or named
    phrases = [column for column in free if mostly(table, column, is_phrase)]
    constant = [column for column in dict.fromkeys(named + phrases) if is_constant(table, column, file_column)]
    if marks:  # A weak model may well write one caption for every picture.
        constant = [column for column in constant if not plain(column).startswith("caption")]
    varied = [column for column in named if column not in constant]
    others = [column for column in phrases if column not in constant + named]

    if varied and not _is_one_family(varied):
        return [only_one(table, varied, "captions", _CAPTION_FLAG)]
    if varied:
        return _unless_rivalled(table, named if _is_one_family(named) else varied, others, phrases)
    if len(free) == 1 and not constant and (free == ["2"] or any(map(is_phrase, sample(table, free[0])))):
        others = free
    if constant and not others and _may_be_chance(table, constant[0]):
        logger.warning("%s: every row has the same caption. Check that column %r is right.", table.source, constant[0])
        return constant[:1]
    if constant and not others:
        raise NoCaptionsError(
            f"{table.source}: column {constant[0]!r} holds {sample(table, constant[0])[0]!r:.60} in every row, so it "
            f"is not taken for captions. Name the right column, or this one anyway, with {_CAPTION_FLAG}. "
            f"{_listing(table)}"
        )
    answers = matching(others, ANSWER_COLUMN)
    if answers and len(answers) + len(matching(others, ASIDE_COLUMN)) == len(others):
        others = answers
    return _said(table, [only_one(table, others, "captions", _CAPTION_FLAG)], constant)


def _may_be_chance(table: Table, constant: str) -> bool:
    """A handful of pictures may well share a caption, in a column that is called so."""
    is_request = _REQUEST.search(str(sample(table, constant)[0]))
    return "caption" in plain(constant) and len(table.rows) < _HANDFUL and not is_request


def _is_one_family(columns: list[str]) -> bool:
    """As caption_1, caption_2 and so on are."""
    return len({plain(column).rstrip("0123456789") for column in columns}) == 1


def _unless_rivalled(table: Table, named: list[str], others: list[str], phrases: list[str]) -> list[str]:
    """`others` hold phrases too, but have no name that says captions."""
    is_worded, says_caption = bool(set(named) & set(phrases)), "caption" in plain(named[0])
    answers = matching(others, ANSWER_COLUMN)
    if matching(named, ASIDE_COLUMN):
        rivals = others
    elif says_caption:
        rivals = []
    else:
        rivals = answers if is_worded else others
    if rivals:
        only_one(table, [named[0], *rivals], "captions", _CAPTION_FLAG)
    unread = [column for column in phrases if column not in named]
    return _said(table, named, unread) if unread else named


def _said(table: Table, chosen: list[str], unread: list[str]) -> list[str]:
    passed_over = f", not {some(list(map(repr, unread)))}" if unread else ""
    names = some(list(map(repr, chosen)))
    logger.info(
        "%s: taking the captions from column %s%s. %s names another.", table.source, names, passed_over, _CAPTION_FLAG
    )
    return chosen


def language_column(table: Table) -> str | None:
    """Captions in several languages must not become one input's references."""
    named = (column for column in table.columns if plain(column) in _LANGUAGE_COLUMNS)
    return next((name for name in named if all(isinstance(row.get(name) or "", str) for row in table.rows)), None)


def in_one_language(table: Table, column: str, language: str | None, file_column: str) -> Table:
    """Where each input has one language, the column may well describe the pictures, and no choice is needed."""
    cells = [cell_text(row.get(column)) for row in table.rows]
    known = some(sorted(set(cells) - {""}), 20)
    if language is None:
        pairs = {(str(row.get(file_column)), plain(cell)) for row, cell in zip(table.rows, cells, strict=True) if cell}
        if len(pairs) > len({file for file, _ in pairs}):
            raise ValueError(
                f"{table.source} captions an input in several languages. Give --data-config one of {known}; "
                f"or {EVERY_LANGUAGE}, to mix them."
            )
    if language in (None, EVERY_LANGUAGE):
        return table
    kept = [index for index, cell in enumerate(cells) if plain(cell) == plain(language)]
    if not kept:
        raise ValueError(f"{table.source} has no captions in {language}. Give --data-config one of {known}.")
    if others := len(cells) - len(kept):
        logger.info("%s: reading %s, and not %d other rows. --data-config chooses.", table.source, language, others)
    return table.only(kept)


def _refuse_segments(table: Table, file_column: str) -> None:
    """Captions that are each of a stretch of a video would be references for all of it.

    One stretch for each file is fine: such tables say where a clip was cut from.
    """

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


class NoCaptionsError(ValueError):
    """The table seems to be about something else."""


def only_one(table: Table, candidates: list[str], what: str, flag: str) -> str:
    if len(candidates) > 1:
        choices = " or ".join(map(repr, candidates[:10]))
        raise ValueError(f"{table.source}: the {what} could be in {choices}. Choose with {flag}. {_listing(table)}")
    if not candidates:
        raise NoCaptionsError(f"{table.source}: found no column of {what}. Name it with {flag}. {_listing(table)}")
    return candidates[0]


def _listing(table: Table) -> str:
    return f"Its columns are: {some([repr(column) for column in table.columns], 40)}."


def matching(columns: list[str], pattern: re.Pattern[str]) -> list[str]:
    return [column for column in columns if pattern.fullmatch(plain(column))]


def is_constant(table: Table, column: str, file_column: str | None) -> bool:
    """Whether several files all have the same in this column."""
    filled = (row for row in table.rows if row.get(column) not in (None, "", []))
    first, has_other_file = next(filled, {}), False
    for row in filled:
        if row[column] != first[column]:
            return False
        has_other_file |= file_column is None or row.get(file_column) != first.get(file_column)
    return has_other_file
