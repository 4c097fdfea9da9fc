"""Which characters the reference tokenizer joins to words, keeps alone, respells or drops."""

import re
import unicodedata

# A caption's shape has one stand-in for each kind of character, which keeps the rules short and quick to compile.
LETTER, MARK, DIGIT, SYMBOL, UNKNOWN = "é", "\u0301", "\u0660", "§", "\0"

QUOTES = {
    **dict.fromkeys("`‘‛‹\x91", "`"),
    **dict.fromkeys("’›\x92", "'"),
    **dict.fromkeys("“«\x93", "``"),
    **dict.fromkeys("”»\x94", "''"),
}
RESPELT = {
    **{"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"},
    **{"¢": "cents", "£": "#", **dict.fromkeys("€¤₠\x80", "$")},
    **{"¼": "1/4", "½": "1/2", "¾": "3/4", "⅓": "1/3", "⅔": "2/3"},
}
SPACES = " \t\xa0\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
HYPHENS = "\u058a\u2010\u2011"
SUPERSCRIPTS, SUBSCRIPTS = "⁰¹²³⁴-⁹", "₀-₉"

_NAMED_IN_RULES = re.compile(
    f"[\0-\x7f{re.escape(''.join([*QUOTES, *RESPELT]))}{SPACES}{HYPHENS}{SUPERSCRIPTS}{SUBSCRIPTS}"
    "\xad⁺⁻₊₋⁄‚„‟、\u066b\u066c]"
)
_MARKS = re.compile(
    "[\u02c2-\u0379\u0384\u0385\u03f6\u0483-\u0487\u055a-\u055f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7"
    "\u0615-\u061a\u064b-\u065e\u0670\u06d6-\u06fe\u070f\u0711\u0730-\u07f3\u0900-\u0903\u093c-\u094e\u0951-\u0955"
    "\u0962\u0963\u0981-\u09e3\u0a01-\u0a4f\u0a81-\u0acf\u0b82-\u0bcd\u0c01-\u0c56\u0d3e-\u0d48\u0e31-\u0e3a"
    "\u0e47-\u0e4e\u0eb1-\u0ecd]"
)
_SYMBOLS = re.compile(
    "[\xa1-\xbf×÷\u037e\u0387\u0589\u05be-\u05c6\u05f3\u05f4\u0600-\u0603\u0606-\u060c\u0614\u061b\u061e\u061f\u066a"
    "\u066d\u06d4\u0700-\u070d\u07f6-\u07f8\u0964\u0965\u0e3f\u0e4f\u1fbd\u2016\u2017\u2020-\u2023\u2030-\u2038\u203b"
    "\u203e-\u2042\u207c-\u207e\u208c-\u208e\u20a4\u2100-\u214f\u2155-\u215e\u2190-\u2bff\u3002\u3012\u30fb"
    "\uff01-\uff65\uffe0\uffe1\uffe5\uffe6]"
)


def shape_of(text: str) -> str:
    """A text of the same length, for the rules to match."""
    return text if text.isascii() else text.translate(_SHAPES)


class _Shapes(dict[int, str]):
    def __missing__(self, code: int) -> str:
        return self.setdefault(code, _stand_in(chr(code)))


def _stand_in(character: str) -> str:
    category = unicodedata.category(character)
    if _NAMED_IN_RULES.match(character):
        return character
    if character > "\uffff":
        return UNKNOWN
    if category.startswith("L"):
        return LETTER
    if category == "Nd":
        return DIGIT
    if _MARKS.match(character):
        return MARK
    return SYMBOL if _SYMBOLS.match(character) else UNKNOWN


_SHAPES = _Shapes()
