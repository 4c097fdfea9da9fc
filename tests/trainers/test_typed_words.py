"""A word-level model that writes text back as it was typed."""

import unicodedata

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import captioner
from captioner.runs.wording import _lengthen_for
from modeling_captioning.vocabulary import SPECIAL_TOKENS, split_typed, typed_tokenizer, usual_ending
from tests.flags import bundled_start, resolved
from tests.paths import RELEASED
from trainers.new_words import learn_typed_words
from trainers.text_bridge import bridge_of

CAPTIONS = ["KIRA bottle (purple), 500 ml - pack of 1", "zq7x_style, square_(shape), ^_^", "A man's  <eos> 一只狗。x"]


def round_trip(processor, captions):
    return [processor.texts(torch.tensor([tokens]))[0] for tokens in processor.labels(captions)]


@settings(max_examples=200)
@given(
    st.lists(st.text(st.sampled_from("aB1 \n.,'s(_<>é一。ก้🐕")), min_size=1, max_size=3),
    st.sampled_from(["x", " .", "。"]),
)
def test_a_vocabulary_spells_the_captions_that_it_was_made_from(texts, ending):
    captions = [unicodedata.normalize("NFC", f"A{text}z{ending}") for text in texts]
    tokens = dict.fromkeys([*SPECIAL_TOKENS.values(), *(token for text in captions for token in split_typed(text))])
    backend = typed_tokenizer(list(tokens), usual_ending(captions)).backend_tokenizer
    backend.encode_special_tokens = True
    assert [backend.decode(backend.encode(text).ids) for text in captions] == captions


@pytest.mark.parametrize("min_count", [None, 5])
def test_the_bundled_model_keeps_what_it_knew_and_spells_the_rest(bundle, shapes, tmp_path, min_count):
    model, files = bundled_start(), shapes["test"]["file"][:]
    before = captioner.pipeline(model)(files, num_beams=1)
    learn_typed_words(model, "tiny-siglip", [[*CAPTIONS, "a red circle"]], min_count, keep_others=True)
    assert captioner.pipeline(model)(files, num_beams=1) == before
    _lengthen_for(model, [CAPTIONS], resolved(init="bundled"))
    model.save_pretrained(tmp_path)
    assert round_trip(captioner.pipeline(tmp_path).processor, CAPTIONS) == CAPTIONS


def test_another_language_replaces_the_english_words(bundle):
    model = bundled_start()
    model.generation_config.non_final_tokens = [model.processor.tokenizer.get_vocab()["a"]]
    learn_typed_words(model, "tiny-siglip", [["ein roter Kreis.", "a Kreis."]], None, keep_others=False)
    words = model.processor.tokenizer.get_vocab()
    assert " Kreis" in words and " circle" not in words and len(bridge_of(model).weights) == len(words)
    assert sorted(model.generation_config.non_final_tokens) == sorted([words[" a"], words["a"]])
    assert round_trip(model.processor, ["ein roter Kreis."]) == ["ein roter Kreis."]
    assert not model.projection.weight.requires_grad


def test_the_bare_command_keeps_a_form_from_the_bundled_model(bundle, folder_of, shapes, tmp_path):
    data = folder_of("photos", range(12), lambda text: f"zq7x_style, ({text.split()[1]}) ^_^")
    captioner.train(data, tmp_path / "model", learning_rate=0.03)
    written = [one["caption"] for one in captioner.caption(shapes["test"], model=tmp_path / "model")]
    assert all(text.startswith("zq7x_style, (") and text.endswith(") ^_^") for text in written)


def test_a_stored_model_with_a_style_goes_on_in_typed_words(tmp_path):
    data = {"data": RELEASED / "shapes", "split_column": "none"}
    (pipe := captioner.pipeline(RELEASED / "v2-start")).processor.style = {
        **{"case": "lower", "capital": False, "ending": "", "marks": {}, "spellings": {"circle": "CIRCLE"}}
    }
    pipe.save_pretrained(tmp_path / "styled")
    captioner.train(**data, output_dir=tmp_path / "model", init=tmp_path / "styled", max_steps=1, forget=True)
    processor = captioner.pipeline(tmp_path / "model").processor
    assert processor.style is None and " CIRCLE" in processor.tokenizer.get_vocab()
