"""Checks captions against the columns of their table, such as a colour or a brand, which scores hardly notice.

A column counts if over half of the captions name their row's value, and clearly more often than by chance. A caption is
`right` if it names its row's value, `wrong` if it names only another of that column, and `missing` if it names none. A
row is `skipped` if its cell is blank or its own references lack the value.

Values match as whole words in any case, and numbers however they are written. The longer value wins, so "Navy Blue"
does not name "Blue". Synonyms do not match, and the brand "Red Tape" names the colour red. A cell of over 200
characters, a list, and a column with one value or with the caption itself are no facts. As a reward, a caption that
names three colours where the reference has one earns a third.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from caption_metrics.tokenizers import plain_words

Words = tuple[str, ...]
Cells = Mapping[str, str]  # One row's, by column.
Captions = Sequence[Sequence[str]]  # Each row's.
Columns = Mapping[str, Sequence[str]]  # Each column's cells, one for each row. A cell may be blank.

_ROWS_TRIED = 1000
_LEAST_BEYOND_CHANCE = 0.25  # Cohen's kappa. A grade "A" is in most captions, whichever row they belong to.
_CONFUSIONS = 5


class Finding(NamedTuple):
    """What one caption says of one column."""

    outcome: Literal["right", "wrong", "missing"]
    value: str  # The row's own.
    others: tuple[str, ...]  # Other values that the caption names. A right caption's are those that no reference does.


class Values:
    """The values of one column, as they may stand in a caption."""

    def __init__(self, cells: Iterable[str]) -> None:
        self.words = {cell: plain_words(cell) for cell in dict.fromkeys(cells)}
        self.spellings = {words: cell.strip() for cell, words in reversed(self.words.items()) if words}
        self._beginnings = {words[:length] for words in self.spellings for length in range(1, len(words) + 1)}
        self._first_words = {words[0] for words in self.spellings}

    def named_in(self, caption: Words) -> list[Words]:
        """A value that lies within a longer one is not named: "Navy Blue" does not name "Blue"."""
        named, covered = [], 0
        for start, word in enumerate(caption):
            if word not in self._first_words:
                continue
            end = longest = start
            while end < len(caption) and caption[start : end + 1] in self._beginnings:
                end += 1
                if caption[start:end] in self.spellings:
                    longest = end
            if longest > max(start, covered):
                named.append(caption[start:longest])
                covered = longest
        return named


class Facts:
    """The facts of some rows, against which any captions of those rows can be checked.

    Args:
        columns: The rows' cells, by column.
        references: Each row's true captions. A cell that none of them names is skipped, since people left it out too.
            With None, only blank cells are.
        other_rows: Cells from the rest of the table. Their values can be named in error too.

    Example:
        >>> facts = Facts({"colour": ["Red", "Blue"]}, [["A red boot"], ["A blue boot"]])
        >>> facts.count(["Red boots", "Red boots"])["colour"]["confusions"]
        [{'value': 'Blue', 'written': 'Red', 'count': 1}]
    """

    def __init__(self, columns: Columns, references: Captions | None = None, other_rows: Columns | None = None) -> None:
        columns, other_rows = _as_text(columns), _as_text(other_rows or {})
        references = references and [[texts] if isinstance(texts, str) else texts for texts in references]
        sizes = set(map(len, columns.values())) | (set() if references is None else {len(references)})
        if len(sizes) > 1:
            raise ValueError(f"the columns and references have from {min(sizes)} to {max(sizes)} rows: give as many")
        self._cells, self._size = columns, max(sizes, default=0)
        self._values = {name: Values([*cells, *other_rows.get(name, ())]) for name, cells in columns.items()}
        worded = [list(map(plain_words, texts)) for texts in references] if columns and references else None
        # For each column and row, the values that a caption may name.
        self._true = {
            name: [[values.words[cell]] for cell in columns[name]]
            if worded is None
            else [[value for words in row for value in values.named_in(words)] for row in worded]
            for name, values in self._values.items()
        }

    def __bool__(self) -> bool:
        return bool(self._cells)

    def check(self, captions: Sequence[str], rows: Sequence[int] | None = None) -> list[dict[str, Finding]]:
        """For each caption, a finding in each column that is not skipped. Without `rows`, each row has one caption."""
        if not self:
            return [{} for _ in captions]
        if rows is None and len(captions) != self._size:
            raise ValueError(f"got {len(captions)} captions for {self._size} rows: give one for each")
        pairs = zip(range(self._size) if rows is None else rows, map(plain_words, captions), strict=True)
        return [
            {name: finding for name in self._cells if (finding := self._finding(name, row, words))}
            for row, words in pairs
        ]

    def _finding(self, column: str, row: int, caption: Words) -> Finding | None:
        values, true = self._values[column], self._true[column][row]
        own = values.words[self._cells[column][row]]
        if not own or own not in true:
            return None
        named = dict.fromkeys(values.named_in(caption))
        # The brand "Red Tape" names a colour, but it is the other colour in the caption that was chosen in error.
        untrue = tuple(values.spellings[value] for value in named if value not in true)
        if own in named:
            return Finding("right", values.spellings[own], untrue)
        others = untrue or tuple(values.spellings[value] for value in named)
        return Finding("wrong" if others else "missing", values.spellings[own], others)

    def count(self, captions: Sequence[str]) -> dict[str, dict[str, Any]]:
        """For each column, the rows that are `right`, `wrong`, `missing` and `skipped`, and the commonest mistakes."""
        checked, counts = self.check(captions), {}
        for name in self._cells:
            findings = [row[name] for row in checked if name in row]
            outcomes = Counter(finding.outcome for finding in findings)
            confusions = Counter((one.value, one.others[0]) for one in findings if one.outcome == "wrong")
            counts[name] = {
                **{outcome: outcomes[outcome] for outcome in ("right", "wrong", "missing")},
                "skipped": len(checked) - len(findings),
                "confusions": [
                    {"value": value, "written": written, "count": count}
                    for (value, written), count in confusions.most_common(_CONFUSIONS)
                ],
            }
        return counts

    def shares_right(self, captions: Sequence[str], rows: Sequence[int] | None = None) -> np.ndarray:
        """From 0 to 1 for each caption, and 0 with nothing to check. Listing three colours earns a third."""
        shares = np.zeros(len(captions))
        for place, findings in enumerate(self.check(captions, rows)):
            earned = [1 / (1 + len(one.others)) for one in findings.values() if one.outcome == "right"]
            shares[place] = sum(earned) / max(1, len(findings))
        return shares

    def wrong(self, captions: Sequence[str], rows: Sequence[int] | None = None) -> list[dict[str, Finding]]:
        """For each caption, the columns that it contradicts."""
        return [
            {name: finding for name, finding in findings.items() if finding.outcome == "wrong"}
            for findings in self.check(captions, rows)
        ]


def _as_text(columns: Mapping[str, Iterable[Any]]) -> Columns:
    return {name: ["" if cell is None else str(cell) for cell in cells] for name, cells in columns.items()}


def fact_columns(cells: Sequence[Cells], references: Captions, by_model: Captions | None = None) -> list[str]:
    """The columns whose value a row's captions usually name. Takes each row's cells, less the blank ones.

    A model may be wrong more often than not, so for the captions `by_model` it is enough that they name some value.
    """
    found = _named_columns(cells, references, is_by_model=False)
    found += _named_columns(cells, by_model, is_by_model=True) if by_model else []
    return list(dict.fromkeys(found))


def _named_columns(cells: Sequence[Cells], all_captions: Captions, is_by_model: bool) -> list[str]:
    rows = [(own, texts) for own, texts in zip(cells, all_captions, strict=True) if own and texts]
    # At random, since a fixed stride could meet only one variant of each product.
    places = np.sort(np.random.default_rng(0).permutation(len(rows))[:_ROWS_TRIED])
    by_column: dict[str, list[tuple[str, list[Words]]]] = {}
    for own, texts in (rows[place] for place in places):
        captions = list(map(plain_words, texts))
        for name, cell in own.items():
            by_column.setdefault(name, []).append((cell, captions))
    return [name for name, filled in by_column.items() if _is_usually_named(filled, is_by_model)]


def _is_usually_named(rows: list[tuple[str, list[Words]]], is_by_model: bool) -> bool:
    values = Values(cell for cell, _ in rows)
    owners = Counter(values.words[cell] for cell, _ in rows)
    own = some = by_chance = 0.0
    for cell, captions in rows:
        # A column that repeats the caption is no fact about it.
        named = {value for words in captions for value in values.named_in(words) if value != words}
        own += (values.words[cell] in named) / len(rows)
        some += bool(named) / len(rows)
        by_chance += sum(owners[value] for value in named) / len(rows) ** 2
    is_usual = (some if is_by_model else own) > 0.5
    return len(values.spellings) > 1 and is_usual and own - by_chance > _LEAST_BEYOND_CHANCE * (1 - by_chance)
