"""Penn Treebank tokens as pycocoevalcap gives them: lower case, without most punctuation.

The file goes from the words and characters that the reference tokenizer (Stanford CoreNLP 3.4.1) knows, through its
rules, to the scanner. A rule is a pattern over a caption's shape, and a way to spell what it matched. The longest match
wins, and of equal ones the first. Where a pattern has a group, only the group is the token: the rest is context, which
counts towards the length and is then read again.
"""

# ruff: noqa: SIM905

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache
from itertools import chain

# In these lists of words, case does not count, except inside brackets.

# Abbreviations keep their full stop. These may also end a sentence, so a letter right after the stop is a new word.
CLOSING_ABBREVIATIONS = r"""
    jan feb mar apr jun jul aug sep sept oct nov dec   mon tue tues wed thu thurs fri
    ala ariz calif colo conn ct dak fla ga ind kan kans ky md mich minn mo mont neb nev okla penn tenn va vt wis wisc
    wyo [A]rk [A]z [D]el [I]ll [L]a [M]ass [M]iss [O]re [P]a [T]ex [W]ash
    assn bancorp bhd bros co corp cos inc intl ltd plc pp?t[ey]s? sys univ
    bldg blvd rd rt sq   ed\.d esq jr ph\.d sr   al est etc ext seq tel
""".split()

# These stand before a name.
LEADING_ABBREVIATIONS = r"""
    dr drs hon messrs mlle mme mr mrs ms msgr prof profs rev   alex jos wm
    adj adm adv asst atty attys brig capt cmdr col comdr cpl det ens gen gov govs insp lieut lt maj pfc pres pvt rep
    reps sen sens sfc sgt spc supt supts treas
    ave ft mt st ste   assoc cie dept elec invt m[ft]g natl   a\.k\.a cf ph vs
""".split()

# These are abbreviations only before a number.
NUMBERING_ABBREVIATIONS = "art ca fig figs no nos op pp prop".split()

# With a capital, these show that the stop in "plan B." ended a sentence, and was not an initial's.
SENTENCE_OPENERS = r"""
    a about according additionally after an as at but earlier he her here however if in it last many more mr\. ms\. now
    once one other our she since so some such that the their then there these they this we what when while yet you
""".split()

# Two words written as one. The first has three letters.
FUSED_WORDS = "cannot gimme gonna gotta lemme wanna".split()

# An apostrophe inside or at an end of these does not split them.
ELIDED_WORDS = r"cont'd\.? nor'easter c'est c'mon e'er s'mores ev'ry li'l nat'l".split()

FILE_EXTENSIONS = """
    bat bmp c cgi class cpp dll doc docx exe gif gz h htm html jar java jpeg jpg mov mp3 pdf php pl png ppt ps py sql
    tar txt wav x xml zip
""".split()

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

Spelling = Callable[[str], str]
Rule = tuple[str, Spelling]


def any_of(alternatives: Iterable[str]) -> str:
    """Longest first, in any case, except for letters in brackets."""
    pattern = "|".join(sorted(alternatives, key=len, reverse=True))
    return "(?i:" + re.sub(r"\[\w+\]", r"(?-i:\g<0>)", pattern) + ")"


_SPACE = f"[{SPACES}\n]"
_LETTER = f"[A-Za-z{LETTER}]"
_LETTER_OR_DIGIT = rf"[A-Za-z{LETTER}\d]"
_WORD_LETTER = rf"(?:[A-Za-z{LETTER}{MARK}\xad]|&[aeiouAEIOU](?i:acute|grave|uml);)"
_WORD_PART = rf"{_WORD_LETTER}(?:{_WORD_LETTER}|\d)*"
_WORD = rf"{_WORD_PART}(?:[.!?]{_WORD_PART})*"
_APOSTROPHE = "(?:['’\x92]|(?i:&apos;))"
_ANY_APOSTROPHE = "(?:['’\x92`‘‛\x91]|(?i:&apos;))"
_CLITIC = f"{_APOSTROPHE}(?i:[smd]|re|ve|ll)"
_NOT = f"[nN]{_ANY_APOSTROPHE}[tT]"
_INITIALS = r"[A-Za-z](?:\.[A-Za-z])+"
_COMPOUND_PART = f"(?:[dDoOlL]{_ANY_APOSTROPHE}{_LETTER_OR_DIGIT})?{_LETTER_OR_DIGIT}+"
_COMPOUND = f"{_COMPOUND_PART}(?:[-_{HYPHENS}]{_COMPOUND_PART})*"
_DOTTED_COMPOUND = rf"[A-Za-z0-9][A-Za-z0-9.,\xad]*(?:-(?:{_INITIALS}\.|[A-Za-z0-9\xad]+))+"
_CAPITALS_COMPOUND = "[A-Z]+(?:(?:(?i:&amp;)|[+&])[A-Z]+)+"
_TAG_NAME = "[A-Za-z][A-Za-z0-9_:.-]*"
_ATTRIBUTE = rf"""{_TAG_NAME}(?: *= *(?:'[^'\n]*'|"[^"\n]*"))?"""
_TAG = rf"<(?:[!?][A-Za-z-][^>\n]*|/{_TAG_NAME} *|{_TAG_NAME}(?: +{_ATTRIBUTE})* *+/? *)>"
_SOFT_STOP = "[,;:、]"

_CURLY_TO_STRAIGHT = str.maketrans(QUOTES)
_BRACKETS_AND_SPACES = str.maketrans({"(": "-lrb-", ")": "-rrb-", " ": "\xa0"})


def _as_is(text: str) -> str:
    return text


def _dropped(text: str) -> str:
    return ""


def _without_soft_hyphens(text: str) -> str:
    return text.replace("\xad", "")


def _straight_quotes(text: str) -> str:
    return text.replace("&apos;", "'").translate(_CURLY_TO_STRAIGHT)


def _unbroken(text: str) -> str:
    return text.replace(" ", "\xa0")


def _unbroken_with_named_brackets(text: str) -> str:
    return text.translate(_BRACKETS_AND_SPACES)


def _ampersands(text: str) -> str:
    return re.sub("(?i)&amp;", "&", text)


def _contractions() -> list[Rule]:
    fused = [f"(?i:({word[:3]}){word[3:]})" for word in FUSED_WORDS]
    elided = [
        f"{_APOSTROPHE}(?i:n{_APOSTROPHE}?|em|till?|cause|[2-9]0s)",
        f"(?i:(?:dunkin|somethin|ol|[ldj]){_APOSTROPHE}|cap{_APOSTROPHE}n)",
        f"[A-HJ-XZn]{_ANY_APOSTROPHE}{_LETTER}{{2,}}",
        f"{_LETTER}+[aeiouyAEIOUY]{_ANY_APOSTROPHE}[aeiouA-Z]{_LETTER}*",
        f"{any_of(ELIDED_WORDS)}|[oO]{_ANY_APOSTROPHE}[oO]",
        f"([yY]{_APOSTROPHE}){_LETTER}",
    ]
    return [
        ("|".join(fused), _as_is),
        ("(?i:('t)(?:is|was))", _as_is),
        (f"({_WORD}){_CLITIC}", _without_soft_hyphens),
        (rf"([A-Za-z\xad]*[A-MO-Za-mo-z]\xad*){_NOT}", _without_soft_hyphens),
        (_WORD, _without_soft_hyphens),
        *((pattern, _as_is) for pattern in elided),
        (f"({_CLITIC})[^A-Za-z]", _straight_quotes),
        (f"({_NOT})[^A-Za-z]", _straight_quotes),
        (f"({_APOSTROPHE}[0-9][0-9]){_SPACE}", _as_is),
    ]


def _addresses() -> list[Rule]:
    outside = r' \t\n"<>|()'
    path = rf"[^{outside}]+[^{outside}.!?{{}},-]"
    label = rf"[^{outside}.!?{{}},]"
    # The range from the comma to the underscore takes in digits and capitals.
    plain_label = rf"[^{outside}`'.!?{{}}$,-_]"
    mail_label = rf"[^{outside}{{}}.\xa0]+"
    file_part = rf"(?:{_WORD_LETTER}|\d)+"
    patterns = [
        rf"(?i:https?)://[^{outside}{{}}]+[^{outside}.!?{{}},-]",
        rf"(?i:www)\.(?:{label}+\.)+[A-Za-z]{{2,4}}/{path}",
        rf"(?i:www)\.(?:{label}+\.)+[A-Za-z]{{2,4}}",
        rf"(?:{plain_label}+\.)+(?i:com|net|org|edu)(?:/{path})?",
        rf"(?:<|(?i:&lt;))?[A-Za-z0-9][^{outside}{{}}\xa0]*@(?:{mail_label}\.)*{mail_label}>?",
        f"@[A-Za-z_][A-Za-z0-9_]*|#{_WORD_LETTER}+",
        rf"({file_part}(?:\.{file_part})*\.{any_of(FILE_EXTENSIONS)})(?:{_SPACE}|[.?!,])",
    ]
    return [(_TAG, _unbroken), *((pattern, _as_is) for pattern in patterns)]


def _numbers() -> list[Rule]:
    gap = "[- \xa0]"
    area_code = rf"(?:\([0-9]{{2,3}}\)[ \xa0]?|\+{{0,2}}(?:[0-9]{{2,4}}{gap})?[0-9]{{2,4}}{gap})"
    return [
        (r"\d{1,2}[-/]\d{1,2}[-/]\d{2,4}", _as_is),
        (r"[-+]?(?:\d*(?:[.:,\xad\u066b\u066c]\d+)+|\d+)", _without_soft_hyphens),
        (f"[⁺⁻₊₋]?(?:[{SUPERSCRIPTS}]+|[{SUBSCRIPTS}]+)", _as_is),
        (rf"(?:\d{{1,4}}{gap})?\d{{1,4}}(?:\\?/|⁄)\d{{1,4}}", _unbroken),
        (f"{area_code}[0-9]{{3,4}}{gap}?[0-9]{{3,5}}", _unbroken_with_named_brackets),
        (r"\+{0,2}(?:[0-9]{2,4}\.)?[0-9]{2,4}\.[0-9]{3,4}\.[0-9]{3,5}", _as_is),
        (r"[A-Z]*\$", _as_is),
    ]


def _abbreviations() -> list[Rule]:
    opener = any_of(f"[{word[0].upper()}]{word[1:]}" for word in SENTENCE_OPENERS)
    return [
        (rf"([A-Za-z])\.{_SPACE}+(?:{opener}|{_TAG}){_SPACE}", _as_is),
        (rf"({any_of(CLOSING_ABBREVIATIONS)}\.)(?s:..)?", _as_is),
        (rf"(?:{any_of(LEADING_ABBREVIATIONS)}|{_INITIALS}|[A-Za-z])\.", _as_is),
        (rf"((?i:(?:canada|eu|japan|korean|non|sino)-u\.s|u\.s\.-u\.(?:k|s\.s\.r))){_SPACE}", _as_is),
        (rf"({any_of(NUMBERING_ABBREVIATIONS)}\.){_SPACE}?\d", _as_is),
        # No sentence ends just before a comma, so that stop belongs to the word.
        (rf"({_WORD}\.){_SOFT_STOP}", _without_soft_hyphens),
        (rf"({_COMPOUND}\.){_SOFT_STOP}", _as_is),
        (rf"({_DOTTED_COMPOUND}\.){_SOFT_STOP}", _without_soft_hyphens),
        (rf"({_CAPITALS_COMPOUND}\.){_SOFT_STOP}", _ampersands),
    ]


def _compounds() -> list[Rule]:
    slashed = "[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}"
    return [
        (_COMPOUND, _as_is),
        (_DOTTED_COMPOUND, _without_soft_hyphens),
        (_CAPITALS_COMPOUND, _ampersands),
        (rf"{slashed}(?:\\?/{slashed}){{1,2}}", _as_is),
        (r"(?i:c\+\+|[cf]#|-[lr][rsc]b-|pro-|anti-)", _as_is),
        (r"(?i:s(?:&amp;|&)(?:p-500|ls))", _ampersands),
    ]


def _punctuation() -> list[Rule]:
    eye = r"[-^x=~<>']"
    faces = rf"\((?:{eye}[_.]?{eye}|[\^x=~<>']-[\^x=~<>'`])\)|{eye}_{eye}"
    quote = f"[{''.join(QUOTES)}‚„‟]"
    return [
        (r"([<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]])[^A-Za-z0-9]", _unbroken_with_named_brackets),
        (faces, _unbroken_with_named_brackets),
        # A straight quote before a letter and more opens a quotation, even where it looks like a clitic.
        (r"(')[A-Za-z][^ \t\n\xa0]", _dropped),
        (f"{_CLITIC}|{_NOT}", _straight_quotes),
        (f"{quote}{{1,2}}", _straight_quotes),
        (r"""''|['"]|&quot;|&apos;|(?i:&nbsp;|&md;|&[mn]dash;)|\.{3,5}|\.(?:[ \xa0]\.){2,4}|-{1,4}""", _dropped),
        (f"[{SPACES}]+", _dropped),
        ("(?i:&amp;)", _ampersands),
        ("(?i:&lt;|&gt;)", lambda text: "<" if text[1] in "lL" else ">"),
        ("(?i:&(?:ht|tl|ur|lr|qc|ql|qr|odq|cdq|quot|apos|#[0-9]+);)", _as_is),
        (r"[?!]+|-{5,}|\*+|(?:\\\*){1,3}|@+|#+|_+|<<|>>", _as_is),
        (f"[{re.escape(''.join(RESPELT))}]", RESPELT.__getitem__),
        (rf"[%&+/<=>\\^|~⁺⁻₊₋⁄、{SYMBOL}]", _as_is),
    ]


@cache
def rules() -> list[tuple[re.Pattern[str], Spelling]]:
    groups = [_contractions(), _numbers(), _abbreviations(), _addresses(), _compounds(), _punctuation()]
    return [(re.compile(pattern), spelling) for group in groups for pattern, spelling in group]


# Brackets stay: the reference lists them in capitals, and compares after lower-casing.
_DROPPED = frozenset(["", "''", "'", "``", "`", ".", "?", "!", ",", ":", "-", "--", "...", ";"])
_LINE_BREAKS = re.compile("[\n\r\v\f\u2028\u2029]")
_ABBREVIATIONS = [*CLOSING_ABBREVIATIONS, *LEADING_ABBREVIATIONS, *NUMBERING_ABBREVIATIONS]
# What word-level models write.
_BARE_WORDS = re.compile("[a-z ]*+").fullmatch
_FUSED_WORDS = frozenset(FUSED_WORDS)
# Most other words need no rule either: letters, perhaps with a comma or a stop that abbreviates nothing.
_PLAIN_WORD = re.compile(rf"(?!{any_of(FUSED_WORDS)}|(?:{any_of(_ABBREVIATIONS)}|.)\.)([A-Za-z]+)[.,]?(?=[ \n]|\Z)")
# What a rule can read across a space: a tag, an initial, "No. 5", "1 1/2", a telephone number, a spaced ellipsis.
_SEES_NEIGHBOURS = re.compile(
    rf"<|(?:(?<![A-Za-z])[A-Za-z]|{any_of(NUMBERING_ABBREVIATIONS)})\.\s*\Z"
    rf"|\A(?:\d+[\\/⁄]|\d\d\d|\.+\d|[{SPACES}])"
)
_REMEMBERED_CHUNKS = 200_000


def split(caption: str, following: str | None = "") -> list[str]:
    """The tokens of a caption. `following` is the next caption of the corpus, or None after the last."""
    if _BARE_WORDS(caption) and _FUSED_WORDS.isdisjoint(tokens := caption.split()):
        return tokens
    if following is None:
        return scan(caption, None)
    try:
        return list(chain.from_iterable(map(_tokens_of_chunk, caption.split(" "))))
    except _NeedsContext:
        return scan(caption, following)


def scan(caption: str, following: str | None) -> list[str]:
    """The same tokens as `split`, read from left to right with nothing remembered."""
    text = _LINE_BREAKS.sub(" ", caption)
    end = len(text)
    if following is not None:
        text += "\n" + _LINE_BREAKS.sub(" ", following) + "\n"
    shape = shape_of(text)
    tokens, position = [], 0
    while position < end:
        if text[position] == " ":
            position = len(text) - len(text[position:].lstrip(SPACES))
        elif plain := _PLAIN_WORD.match(shape, position):
            tokens.append(plain[1].lower())
            position = plain.end()
        else:
            token, position = _longest_match(text, shape, position)
            if token not in _DROPPED:
                tokens.append(token)
    return tokens


def _longest_match(text: str, shape: str, position: int) -> tuple[str, int]:
    """The token at a position, and where it ends. A character that no rule knows gives no token."""
    best, reach = None, position
    for pattern, spelling in rules():
        match = pattern.match(shape, position)
        if match and match.end() > reach:
            best, reach = (match, spelling), match.end()
    if best is None:
        return "", position + 1
    match, spelling = best
    end = match.end(match.lastindex or 0)
    return spelling(text[position:end]).lower().rstrip(), end


class _NeedsContext(Exception):
    """The tokens of a chunk depend on its neighbours."""


class _Chunks(dict[str, list[str]]):
    """The tokens of what stands between two spaces. Captions repeat few such chunks, so each is scanned once."""

    def __missing__(self, chunk: str) -> list[str]:
        if plain := _PLAIN_WORD.fullmatch(chunk):
            tokens = [plain[1].lower()]
        elif _SEES_NEIGHBOURS.search(chunk):
            raise _NeedsContext
        else:
            tokens = scan(chunk, "")
        if len(self) >= _REMEMBERED_CHUNKS:
            self.clear()
        self[chunk] = tokens
        return tokens


_tokens_of_chunk = _Chunks().__getitem__
