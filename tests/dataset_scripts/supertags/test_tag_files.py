import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataset_scripts.supertags import add_supertags
from dataset_scripts.supertags.captions import tag_captions
from dataset_scripts.supertags.parses import ParseIndex, is_category, read_parses
from modeling_captioning.words import split_words
from tests.paths import RELEASED

# Each is "a dog runs", a failed parse, and "red kites", laid out as that parser prints them.
DOG = (
    r"(<T S[dcl] 1 2> (<T NP 0 2> (<L NP/N DT DT a NP/N>) (<L N NN NN dog N>) ) (<L S[dcl]\NP VB VB runs S[dcl]\NP>) ) "
)
KITES = "(<T NP 0 1> (<T N 1 2> (<L N/N POS POS red N/N>) (<L N POS POS kites N>) ) ) "
SECOND_BEST = KITES.replace("N/N", "NP/N")


def conll(number, *tokens):
    rows = [
        f"{i}\t{w}\tXX\tXX\tXX\t_\t0\t{tag}\t_\t(<L {tag} XX XX {w} {tag}>)" for i, (w, tag) in enumerate(tokens, 1)
    ]
    return "\n".join([f"# ID={number}", "# log probability=-0.12", *rows, ""])


OUTPUTS = {
    "supertags": "a|DT|NP/N dog|NN|N runs|VBZ|S[dcl]\\NP\n\nred|JJ|N/N kites|NNS|N\n",
    "supertags without POS": "a||NP/N dog||N runs||S[dcl]\\NP\n\nred||N/N kites||N",
    "auto from EasySRL": f"ID=1\n{DOG}\nID=2\n(<L NP NN NN fail N>)\nID=3\n{KITES}\n",
    "auto from depccg, 2-best": (
        f"ID=1, log probability=-0.1\n{DOG}\nID=2, log probability=-inf\n(<L NP XX XX FAILED NP>)\n"
        f"ID=3, log probability=-0.2\n{KITES}\nID=3, log probability=-4.0\n{SECOND_BEST}\n\n"
    ),
    "conll": conll(1, ("a", "NP/N"), ("dog", "N"), ("runs", r"S[dcl]\NP"))
    + conll(2, ("FAILED", "NP"))
    + conll(3, ("red", "N/N"), ("kites", "N"))
    + conll(3, ("red", "NP/N"), ("kites", "N")),
    "captioner-supertags": (
        '{"format": "captioner-supertags", "version": 1}\n'
        '{"words": ["a", "dog", "runs"], "tags": ["NP/N", "N", "S[dcl]\\\\NP"]}\n'
        '{"words": ["up", "up"], "tags": ["", ""]}\n{"words": ["red", "kites"], "tags": ["N/N", "N"]}\n'
    ),
}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_every_format_gives_the_same_tags_and_masks_the_failure(kind, encoding, newline, write, dataset_of):
    path = write(OUTPUTS[kind].replace("\n", newline), encoding=encoding)
    tagged, record = add_supertags(dataset_of(["Red kites!", "Up, up"], [], ["A dog runs."]), path)

    assert tagged[:]["tags"] == [[["N/N", "N"], ["", ""]], [], [["NP/N", "N", r"S[dcl]\NP"]]]
    assert len(record.pop("fingerprint")) == 16
    assert record == {
        "source": "tag file",
        "file": "tags.txt",
        "format": kind.split()[0],
        "failed_parses": 1,
        "captions_tagged": 2,
        "captions_masked": 1,
        "words_tagged": 5,
        "words_masked": 2,
    }


@pytest.mark.parametrize(
    ("caption", "parse", "expected"),
    [
        ("A man's hat.", r"A||NP/N man||N 's||(NP/N)\NP hat||N .||.", ["NP/N", "N", r"(NP/N)\NP", "N"]),
        ("a man's hat", "a||NP/N man's||N/N hat||N", ["NP/N", "", "", "N"]),
        ("a T-shirt sale", "a||NP/N T||N/N -||: shirt||N/N sale||N", ["NP/N", "", "N"]),
        ("it isn't red", r"it||NP is||S/NP n't||S\S red||N", ["NP", "", "N"]),
        ("a (red) hat", "a||NP/N -LRB-||LRB red||N/N -RRB-||RRB hat||N", ["NP/N", "N/N", "N"]),
        ("hat | coat", "hat||N |||, coat||NP", ["N", "NP"]),
        ("black/white cafe\u0301", r"black\/white||N/N Café||N", ["N/N", "N"]),
        ("a bus stop", "a||NP/N bus~stop||N", ["NP/N", "", ""]),
        ("#1 fan", "#1||N/N fan||N", ["N/N", "N"]),
    ],
)
def test_a_word_cut_another_way_is_masked_and_its_neighbours_keep_their_tags(caption, parse, expected, write):
    assert ParseIndex(read_parses(write(parse)).parses).tags(split_words(caption)) == expected


@given(st.lists(st.lists(st.text("ab", min_size=1, max_size=2), min_size=1, max_size=4), min_size=1), st.data())
def test_no_tag_ever_lands_on_another_word(sentences, data):
    kept = data.draw(st.lists(st.sampled_from(sentences)))
    index = ParseIndex([(word, f"N[{word}]") for word in words] for words in kept)
    for words in sentences:
        tags = index.tags(words)
        assert all(tag in ("", f"N[{word}]") for word, tag in zip(words, tags, strict=True))
        assert all(tags) or words not in kept


def test_a_subset_in_another_order_finds_its_parses(write, dataset_of):
    path = write("".join(f"w{n}||N[n{n}]\n" for n in range(50)))
    subset = dataset_of(*([f"W{n}."] for n in range(50))).select([41, 7])
    assert add_supertags(subset, str(path))[0][:]["tags"] == [[["N[n41]"]], [["N[n7]"]]]


def test_outputs_joined_from_several_runs_may_repeat_ids(write, dataset_of):
    _, record = add_supertags(dataset_of(["a dog runs", "red kites"]), write(f"ID=1\n{DOG}\nID=1\n{KITES}\n"))
    assert record["captions_tagged"] == 2


def test_a_file_for_other_captions_is_refused(write, dataset_of):
    with pytest.raises(ValueError, match=r"tags\.txt does not match.* 1 of 3,.*'a cat'.*--write-sentences"):
        add_supertags(dataset_of(["red kites", "A cat.", "a cow", "..."]), write(OUTPUTS["supertags"]))


def test_a_missing_file_or_a_folder_is_named(tmp_path, dataset_of):
    with pytest.raises(OSError, match=r"gone\.txt does not exist"):
        add_supertags(dataset_of(["a cat"]), tmp_path / "gone.txt")
    with pytest.raises(OSError, match="is a folder"):
        add_supertags(dataset_of(["a cat"]), tmp_path)


HEADER = json.dumps({"format": "captioner-supertags", "version": 1}) + "\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n\n", "holds no parses"),
        ("a dog runs\n", "line 1: 'a' is not word"),
        ("a||NP/N\na|DT|O dog|NN|O\n", "line 2: 'O' is not a CCG category"),
        ("a||NP/N dog||(S[dcl]\\N", "line 1: .* is not a CCG category"),
        (f"ID=1\n{DOG[:-30]}", "line 2: expected a whole tree"),
        (f"ID=1\n{DOG[: DOG.index('(<L S')]}", "line 2: expected a whole tree"),
        ("1\ta\ta\tDT\n", "column 8"),
        ("1\ta\ta\tDET\tDT\t_\t2\tdet\t_\t_\n", "'det' is not a CCG category"),
        (OUTPUTS["conll"].replace("2\tdog", "5\tdog"), "line 4: word number '5'"),
        ('{"images": []}', "does not start with"),
        (HEADER.replace("1", "2"), "format version 2"),
        (HEADER + '{"words": ["a"], "tags": []}', "line 2: there are 1 words and 0 tags"),
        (HEADER + '{"words": "a", "tags": "N"}', "line 2: expected .words."),
        (HEADER + '{"words": ["a', "line 2: expected a whole JSON object"),
    ],
)
def test_a_damaged_file_is_refused_with_its_line(text, cause, write):
    with pytest.raises(ValueError, match=rf"tags\.txt.*{cause}.*EasySRL"):
        read_parses(write(text))


def test_categories():
    assert all(map(is_category, ["N", ",", "conj", "NP[nb]/N", r"((S\NP)\(S\NP))/NP", r"S[X]/(S[X]\NP)"]))
    assert not any(map(is_category, ["", "NN", "N/", "(N", "N)(N", "@", "NNP", "N[", "N N"]))


def test_a_released_tag_file_opens():
    released = RELEASED / "v1-tags.jsonl"
    assert tag_captions(["Two cats sleep"], released)[0] == [["N/N", "N", "S[dcl]\\NP"]]
