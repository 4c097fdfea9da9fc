"""The kinds of token that the reference tokenizer (Stanford CoreNLP 3.4.1) tells apart.

A rule is a pattern over a caption's shape, and a way to spell what it matched. The longest match wins, and of equal
ones the first. Where a pattern has a group, only the group is the token: the rest is context, which counts towards
the length and is then read again.
"""

import re
from collections.abc import Callable, Iterable
from functools import cache

from caption_metrics import ptb_characters as characters
from caption_metrics import ptb_words as words

Spelling = Callable[[str], str]
Rule = tuple[str, Spelling]


def any_of(alternatives: Iterable[str]) -> str:
    """Longest first, in any case, except for letters in brackets."""
    pattern = "|".join(sorted(alternatives, key=len, reverse=True))
    return "(?i:" + re.sub(r"\[\w+\]", r"(?-i:\g<0>)", pattern) + ")"


_SPACE = f"[{characters.SPACES}\n]"
_LETTER = f"[A-Za-z{characters.LETTER}]"
_LETTER_OR_DIGIT = rf"[A-Za-z{characters.LETTER}\d]"
_WORD_LETTER = rf"(?:[A-Za-z{characters.LETTER}{characters.MARK}\xad]|&[aeiouAEIOU](?i:acute|grave|uml);)"
_WORD_PART = rf"{_WORD_LETTER}(?:{_WORD_LETTER}|\d)*"
_WORD = rf"{_WORD_PART}(?:[.!?]{_WORD_PART})*"
_APOSTROPHE = "(?:['’\x92]|(?i:&apos;))"
_ANY_APOSTROPHE = "(?:['’\x92`‘‛\x91]|(?i:&apos;))"
_CLITIC = f"{_APOSTROPHE}(?i:[smd]|re|ve|ll)"
_NOT = f"[nN]{_ANY_APOSTROPHE}[tT]"
_INITIALS = r"[A-Za-z](?:\.[A-Za-z])+"
_COMPOUND_PART = f"(?:[dDoOlL]{_ANY_APOSTROPHE}{_LETTER_OR_DIGIT})?{_LETTER_OR_DIGIT}+"
_COMPOUND = f"{_COMPOUND_PART}(?:[-_{characters.HYPHENS}]{_COMPOUND_PART})*"
_DOTTED_COMPOUND = rf"[A-Za-z0-9][A-Za-z0-9.,\xad]*(?:-(?:{_INITIALS}\.|[A-Za-z0-9\xad]+))+"
_CAPITALS_COMPOUND = "[A-Z]+(?:(?:(?i:&amp;)|[+&])[A-Z]+)+"
_TAG_NAME = "[A-Za-z][A-Za-z0-9_:.-]*"
_ATTRIBUTE = rf"""{_TAG_NAME}(?: *= *(?:'[^'\n]*'|"[^"\n]*"))?"""
_TAG = rf"<(?:[!?][A-Za-z-][^>\n]*|/{_TAG_NAME} *|{_TAG_NAME}(?: +{_ATTRIBUTE})* *+/? *)>"
_SOFT_STOP = "[,;:、]"

_CURLY_TO_STRAIGHT = str.maketrans(characters.QUOTES)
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
    fused = [f"(?i:({word[:3]}){word[3:]})" for word in words.FUSED_WORDS]
    elided = [
        f"{_APOSTROPHE}(?i:n{_APOSTROPHE}?|em|till?|cause|[2-9]0s)",
        f"(?i:(?:dunkin|somethin|ol|[ldj]){_APOSTROPHE}|cap{_APOSTROPHE}n)",
        f"[A-HJ-XZn]{_ANY_APOSTROPHE}{_LETTER}{{2,}}",
        f"{_LETTER}+[aeiouyAEIOUY]{_ANY_APOSTROPHE}[aeiouA-Z]{_LETTER}*",
        f"{any_of(words.ELIDED_WORDS)}|[oO]{_ANY_APOSTROPHE}[oO]",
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
        rf"({file_part}(?:\.{file_part})*\.{any_of(words.FILE_EXTENSIONS)})(?:{_SPACE}|[.?!,])",
    ]
    return [(_TAG, _unbroken), *((pattern, _as_is) for pattern in patterns)]


def _numbers() -> list[Rule]:
    gap = "[- \xa0]"
    area_code = rf"(?:\([0-9]{{2,3}}\)[ \xa0]?|\+{{0,2}}(?:[0-9]{{2,4}}{gap})?[0-9]{{2,4}}{gap})"
    return [
        (r"\d{1,2}[-/]\d{1,2}[-/]\d{2,4}", _as_is),
        (r"[-+]?(?:\d*(?:[.:,\xad\u066b\u066c]\d+)+|\d+)", _without_soft_hyphens),
        (f"[⁺⁻₊₋]?(?:[{characters.SUPERSCRIPTS}]+|[{characters.SUBSCRIPTS}]+)", _as_is),
        (rf"(?:\d{{1,4}}{gap})?\d{{1,4}}(?:\\?/|⁄)\d{{1,4}}", _unbroken),
        (f"{area_code}[0-9]{{3,4}}{gap}?[0-9]{{3,5}}", _unbroken_with_named_brackets),
        (r"\+{0,2}(?:[0-9]{2,4}\.)?[0-9]{2,4}\.[0-9]{3,4}\.[0-9]{3,5}", _as_is),
        (r"[A-Z]*\$", _as_is),
    ]


def _abbreviations() -> list[Rule]:
    opener = any_of(f"[{word[0].upper()}]{word[1:]}" for word in words.SENTENCE_OPENERS)
    return [
        (rf"([A-Za-z])\.{_SPACE}+(?:{opener}|{_TAG}){_SPACE}", _as_is),
        (rf"({any_of(words.CLOSING_ABBREVIATIONS)}\.)(?s:..)?", _as_is),
        (rf"(?:{any_of(words.LEADING_ABBREVIATIONS)}|{_INITIALS}|[A-Za-z])\.", _as_is),
        (rf"((?i:(?:canada|eu|japan|korean|non|sino)-u\.s|u\.s\.-u\.(?:k|s\.s\.r))){_SPACE}", _as_is),
        (rf"({any_of(words.NUMBERING_ABBREVIATIONS)}\.){_SPACE}?\d", _as_is),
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
    quote = f"[{''.join(characters.QUOTES)}‚„‟]"
    return [
        (r"([<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]])[^A-Za-z0-9]", _unbroken_with_named_brackets),
        (faces, _unbroken_with_named_brackets),
        # A straight quote before a letter and more opens a quotation, even where it looks like a clitic.
        (r"(')[A-Za-z][^ \t\n\xa0]", _dropped),
        (f"{_CLITIC}|{_NOT}", _straight_quotes),
        (f"{quote}{{1,2}}", _straight_quotes),
        (r"""''|['"]|&quot;|&apos;|(?i:&nbsp;|&md;|&[mn]dash;)|\.{3,5}|\.(?:[ \xa0]\.){2,4}|-{1,4}""", _dropped),
        (f"[{characters.SPACES}]+", _dropped),
        ("(?i:&amp;)", _ampersands),
        ("(?i:&lt;|&gt;)", lambda text: "<" if text[1] in "lL" else ">"),
        ("(?i:&(?:ht|tl|ur|lr|qc|ql|qr|odq|cdq|quot|apos|#[0-9]+);)", _as_is),
        (r"[?!]+|-{5,}|\*+|(?:\\\*){1,3}|@+|#+|_+|<<|>>", _as_is),
        (f"[{re.escape(''.join(characters.RESPELT))}]", characters.RESPELT.__getitem__),
        (rf"[%&+/<=>\\^|~⁺⁻₊₋⁄、{characters.SYMBOL}]", _as_is),
    ]


@cache
def rules() -> list[tuple[re.Pattern[str], Spelling]]:
    groups = [_contractions(), _numbers(), _abbreviations(), _addresses(), _compounds(), _punctuation()]
    return [(re.compile(pattern), spelling) for group in groups for pattern, spelling in group]
