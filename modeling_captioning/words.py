"""How a caption is cut into the words that a word-level model reads and writes."""

from tokenizers import PreTokenizedString, Regex, decoders, normalizers, pre_tokenizers

# Scripts written without spaces are cut into characters, each with its combining marks.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[\p{{L}}\p{{M}}\p{{N}}\u200c\u200d&&[^{_UNSPACED}]]"
_POSSESSIVE = rf"'s(?!{_LETTER})"
_JOINT = rf"(?:(?!{_POSSESSIVE})['\-/&]|(?<=\d)[.,:](?=\d))"
_WORD = rf"[{_UNSPACED}&&[^\p{{P}}]]\p{{M}}*|{_POSSESSIVE}|{_LETTER}+(?:{_JOINT}{_LETTER}+)*"


def word_normalizer() -> normalizers.Normalizer:
    return normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase(), normalizers.Replace("’", "'")])


def word_splitter() -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Split(Regex(_WORD), behavior="removed", invert=True)


def word_joiner() -> decoders.Decoder:
    """Puts a space between words, except where the language writes none."""
    unwanted_space = rf"\A |(?<=[{_UNSPACED}]) (?=[{_UNSPACED}])| (?={_POSSESSIVE})"
    spaces = decoders.WordPiece(prefix="\0", cleanup=False)
    return decoders.Sequence([spaces, decoders.Fuse(), decoders.Replace(Regex(unwanted_space), "")])


_NORMALIZER, _SPLITTER = word_normalizer(), word_splitter()


def split_words(caption: str) -> list[str]:
    """Lower-case words without punctuation: "A man's T-shirt." gives a, man, 's, t-shirt."""
    return [word for word, _ in _SPLITTER.pre_tokenize_str(_NORMALIZER.normalize_str(caption))]


def word_spans(caption: str) -> list[tuple[int, int]]:
    """Where in the caption each of its `split_words` stands."""
    text = PreTokenizedString(caption)
    text.normalize(_NORMALIZER.normalize)
    _SPLITTER.pre_tokenize(text)
    return [span for _, span, _ in text.get_splits(offset_referential="original", offset_type="char")]
