import pytest
from huggingface_hub import ModelCard

from model_cards.exports import SourceCard

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.parametrize(("kind", "library"), [("onnx", "onnx"), ("peft", "peft"), ("merged", "transformers")])
def test_the_hub_reads_the_metadata_of_every_export(kind, library):
    card = ModelCard(SourceCard("---\ntags: [old]\n---\n# Mine", "").for_export(kind, SMOLVLM, "Use it."))
    assert (card.data.library_name, card.data.base_model, card.data.license) == (library, SMOLVLM, "apache-2.0")
    assert card.data.pipeline_tag.startswith("image-") and card.text.split() == ["Use", "it.", "#", "Mine"]


def test_the_users_licence_wins_and_none_is_made_up():
    own = SourceCard("---\nlicense: cc-by-nc-4.0\n---\n# Mine", "")
    assert ModelCard(own.for_export("merged", SMOLVLM, "")).data.license == "cc-by-nc-4.0"
    unknown = ModelCard(SourceCard("", "").for_export("onnx", "a-folder", "")).data
    assert (unknown.license, unknown.base_model) == ("unknown", None)
