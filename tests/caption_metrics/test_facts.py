import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caption_metrics import Facts
from caption_metrics.diagnostics import describe_mistakes, word_use
from caption_metrics.facts import fact_columns
from caption_metrics.rewards import prepare_reward
from caption_metrics.tokenizers import plain_words

# The cell, the reference, the model's caption, and what a person makes of that.
WORKED = [
    ("Black", "Acme Black Boots", "acme BLACK boots", "right"),
    ("Black", "Acme Black Boots", "Acme Blackberry Boots", "missing"),
    ("Brown", "Acme Brown Boots", "Acme Black Boots", "wrong"),
    ("brown", "Acme Brown Heels", "Acme Heels (black).", "wrong"),
    ("Navy Blue", "Acme Navy Blue Boots", "Acme navy-blue Boots", "right"),
    ("Navy Blue", "Acme Navy Blue Boots", "Acme Blue Boots", "wrong"),
    ("Blue", "Acme Blue Boots", "Acme Navy Blue Boots", "wrong"),
    ("Blue", "Acme Blue Boots", "", "missing"),
    ("Blue", "Acme Navy Blue Boots", "Acme Blue Boots", None),
    ("Beige", "Acme Light Cocoa Boots", "Acme Black Boots", None),
    ("", "Acme Boots", "Acme Black Boots", None),
    ("Red", "Acme Red Boots", "Acme Red & Black Boots", "right"),
    ("Brown", "Red Tape Brown Boots", "Red Tape Black Boots", "wrong"),
]


def outcomes(cells, references, captions, **others):
    facts = Facts({"colour": cells}, references and [[text] for text in references], **others)
    return [row["colour"].outcome if row else None for row in facts.check(captions)]


def test_a_worked_example():
    cells, references, captions, expected = zip(*WORKED, strict=True)
    assert outcomes(cells, references, captions) == list(expected)
    counts = Facts({"colour": cells}, [[text] for text in references]).count(captions)
    confusions = [("Brown", "Black", 3), ("Navy Blue", "Blue", 1), ("Blue", "Navy Blue", 1)]
    assert [tuple(one.values()) for one in counts["colour"].pop("confusions")] == confusions
    assert counts == {"colour": {"right": 3, "wrong": 5, "missing": 2, "skipped": 3}}


@pytest.mark.parametrize(
    ("own", "other", "right", "wrong", "missing"),
    [
        ("蓝色", "深蓝色", "一双蓝色的鞋", "一双深蓝色的鞋", "一双蓝的鞋"),
        ("Nike", "彪马", "一双NIKE运动鞋", "一双彪马运动鞋", "一双Nikes运动鞋"),
        ("ブルー", "レッド", "ﾌﾞﾙｰのくつ", "レッドのくつ", "くつ"),
        ("สีแดง", "สีดำ", "รองเท้าสีแดง", "รองเท้าสีดำ", "รองเท้า"),
        ("Синий", "Красный", "СИНИЙ ботинок", "красный ботинок", "ботинок"),
        ("Weiß", "Grün", "Schuh, WEISS", "Schuh, gru\u0308n", "Weißbier"),
        ("Kırmızı", "Gri", "KIRMIZI ayakkabı", "GRİ ayakkabı", "ayakkabı"),
        ("Men", "Women", "Men’s boots", "Women's boots", "boots for menfolk"),
        ("12", "12.5", "a 12 mm bolt", "a 12.5 mm bolt", "a 120 mm bolt"),
        ("12.0", "9,50", "a 12 mm bolt", "a 9.5mm or 9.5 mm bolt", "a 12.05 mm bolt"),
        ("1,200", "1.200,5", "1200 ml", "1200.5 ml", "1.2 or 200 ml"),
        ("S", "M", "shirt, size S", "men's shirt, size M", "men's shirt"),
    ],
)
def test_values_are_found_as_whole_words_in_any_script(own, other, right, wrong, missing):
    found = outcomes([own] * 3, [right] * 3, [right, wrong, missing], other_rows={"colour": [other]})
    assert found == ["right", "wrong", "missing"]


@given(st.text(st.characters(max_codepoint=127), max_size=30) | st.text("a1.,'s_ -", max_size=12))
def test_ascii_text_has_the_same_words_by_its_quick_path(text):
    assert (*plain_words(text), "é") == plain_words(f"{text} é")


PHRASES = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map(" ".join)


@given(st.lists(PHRASES, min_size=1, max_size=5), st.lists(st.sampled_from("abcd"), max_size=8).map(" ".join))
def test_outcomes_agree_with_an_exhaustive_search(values, caption):
    spans = {
        (match.start(), match.start() + len(value), value)
        for value in values
        for match in re.finditer(f"(?={value})", caption)
    }
    named = {
        value
        for start, end, value in spans
        if not any(left <= start and end <= right and other != value for left, right, other in spans)
    }
    expected = ["right" if value in named else "wrong" if named else "missing" for value in values]
    assert outcomes(values, None, [caption] * len(values)) == expected


def test_any_of_several_references_may_name_the_value():
    facts = Facts({"colour": ["red", "blue"]}, [["a boot", "a red boot"], ["a boot", "one boot"]])
    assert [list(row) for row in facts.check(["a blue boot"] * 2)] == [["colour"], []]


def test_cells_may_be_numbers_or_none_and_a_row_may_have_a_lone_reference():
    counts = Facts({"size": [8, 9.0, None]}, ["size 8", "size 9", "none"]).count(["size 9"] * 3)["size"]
    assert [counts[outcome] for outcome in ("right", "wrong", "skipped")] == [1, 1, 1]


def test_rows_that_do_not_line_up_are_refused():
    with pytest.raises(ValueError, match="from 1 to 2 rows"):
        Facts({"colour": ["red", "blue"]}, [["a red boot"]])
    with pytest.raises(ValueError, match="1 captions for 2 rows"):
        Facts({"colour": ["red", "blue"]}).count(["a red boot"])


def test_only_columns_that_captions_usually_name_are_facts():
    colours, kinds = ["red", "blue", "green", "pink"], ["boot", "heel", "flat"]
    captions = [f"a {colours[row % 4]} {kinds[row % 3] if row < 12 else 'shoe'} by Acme, X{row}" for row in range(40)]
    cells = [
        {
            "colour": colours[row % 4],
            "code": f"X{row}",
            "seldom named": kinds[row % 3],
            "constant": "Acme",
            "grade": "A" if row % 5 else "B",
            "the caption again": caption.upper(),
            "price": str(row + 100),
        }
        for row, caption in enumerate(captions)
    ]
    references = [[caption] for caption in captions]
    assert fact_columns(cells, references) == ["colour", "code"]
    assert fact_columns(cells * 2, references + [[]] * 40) == ["colour", "code"]  # Rows with no caption have no say.


def test_a_models_captions_show_a_column_although_most_are_wrong():
    cells = [{"brand": f"B{row % 10}", "size": str(row)} for row in range(50)]
    written = [[f"B{row % 10 if row < 20 else (row + 1) % 10} boot"] for row in range(50)]
    assert (fact_columns(cells, written), fact_columns(cells, [[]] * 50, written)) == ([], ["brand"])


def test_the_reward_is_the_share_of_facts_and_a_list_of_colours_earns_a_part():
    references = [["Acme red boot"], ["Bolt blue and red boot"], ["a green boot"]]
    facts = Facts({"colour": ["red", "blue", "green"], "brand": ["Acme", "Bolt", ""]}, references)
    captions = ["Acme red", "Bolt red", "Bolt blue", "Acme red blue green", "Bolt blue red", "green"]
    batch = ([0, 0, 0, 0, 1, 2], captions, [True] * 6)
    assert prepare_reward("facts", references, facts=facts)(*batch) == pytest.approx([1, 0.5, 0, 2 / 3, 1, 1])
    both, alone = (prepare_reward(spec, references, facts=facts)(*batch) for spec in ("cider_d+2*facts", "cider_d"))
    assert both - alone == pytest.approx([2, 1, 0, 4 / 3, 2, 2])
    with pytest.raises(ValueError, match="needs a table with a column"):
        prepare_reward("cider_d+facts", references)


def test_overused_and_missed_words_are_counted():
    captions = ["A black dog"] * 9 + ["A brown dog"]
    references = [["The black dog"]] * 3 + [["The brown dog"]] * 3 + [["a brown puppy", "a tan puppy"]] * 4
    use = word_use(captions, references)
    listed = {kind: [tuple(row.values()) for row in rows] for kind, rows in use.items()}
    assert listed["overused"] == [("black", 9, 3), ("dog", 10, 6)]
    assert listed["missed"] == [("puppy", 0, 4), ("brown", 1, 5), ("tan", 0, 2)]
    assert describe_mistakes({"words": use})[0] == (
        "Overused: 'black' is written 9 times, where your captions have it 3 times. Also 'dog' (10 against 6)."
    )
    assert describe_mistakes({"words": word_use(captions, [[text] for text in captions])}) == []


@pytest.mark.parametrize(
    "reference", ["men's shoes", "men`s shoes", "men´s shoes", "men ' s shoes", "they're men s shoes"]
)
def test_the_fragment_of_a_word_is_not_missed(reference):
    assert word_use(["they men shoes"] * 3, [[reference]] * 3)["missed"] == []
