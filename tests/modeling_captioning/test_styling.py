import pytest

from modeling_captioning.vocabulary import learn_style
from modeling_captioning.words import apply_style


@pytest.mark.parametrize(
    ("captions", "written", "expected"),
    [
        (["a dog runs", "a cat"], "a dog's toy", "a dog's toy"),
        (
            ["A dog in Paris.", "The NASA logo."],
            "the dog with a nasa hat in paris",
            "The dog with a NASA hat in Paris.",
        ),
        (["There is a road .", "It is a farm ."], "it is a road", "It is a road ."),
        (["Red Cotton Shirt", "Blue Jeans"], "blue silk shirt", "Blue Silk Shirt"),
        (["NO ENTRY"], "no dogs", "NO DOGS"),
        (["red, cotton, long sleeves", "red, wool"], "red silk long sleeves", "red, silk long sleeves"),
        (["Heart is normal. Lungs are clear."], "heart is normal lungs are dark", "Heart is normal. Lungs are dark."),
        (["iPhone on a desk", "A cat", "A dog"], "iphone and a cat", "iPhone and a cat"),
        (["一只狗在跑。"], "一只猫", "一只猫。"),
        (["(A dog)", "..."], "", ""),
    ],
)
def test_words_get_the_case_and_marks_that_most_captions_have(captions, written, expected):
    assert apply_style(written, learn_style(captions)) == expected
