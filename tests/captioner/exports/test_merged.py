"""A standard SmolVLM, which is read here by transformers and peft alone."""

import csv
import shutil
from pathlib import Path

import pytest
import transformers
from huggingface_hub import ModelCard

import captioner as api
from captioner.exports import merged
from modeling_captioning import bundled, modeling_vlm

COLOURS = {"red": "a red thing", "green": "a green thing", "": "a plain thing"}


@pytest.fixture(scope="module", autouse=True)
def published(stock_folder, siglip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("merged")
    for model in (siglip, stock_folder("smolvlm")):
        (folder / model.name).symlink_to(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bundled, "backbone_name", lambda: siglip.name)
        patch.setattr(modeling_vlm, "DEFAULT_VLM", "smolvlm")
        patch.setattr(merged, "_LEARNING_RATE", 0.01)  # For a tiny model with random weights.
        patch.chdir(folder)  # Where the names lead to the published models, as Hub ids would.
        yield


@pytest.fixture(scope="module")
def with_facts(published, shapes):
    """The result of the export, whose folder is `facts-merged`."""
    files = [Path(shutil.copy(file, ".")).name for file in shapes["train"]["file"][:4]]
    rows = [(file, *pair, "train" if file != files[0] else "validation") for file in files for pair in COLOURS.items()]
    with Path("shop.csv").open("w", newline="") as table:
        csv.writer(table).writerows([("image", "colour", "caption", "split"), *rows])
    settings = {"max_steps": 150, "learning_rate": 0.015, "keep_best_model": False, "prompt": "Say {{ it }}."}
    api.train("shop.csv", "facts", context_column="colour", model="vlm", **settings)
    return api.export("facts-merged", "shop.csv", model="facts", merged=True)


def asked(pipe, file, text):
    content = [{"type": "image", "image": file}, {"type": "text", "text": text}]
    return pipe(text=[{"role": "user", "content": content}], return_full_text=False)[0]["generated_text"].strip()


def test_the_plain_pipeline_writes_the_captions_for_any_request_and_reads_facts_from_its_lines(with_facts, shapes):
    assert not [file for file in Path("facts-merged").iterdir() if file.suffix == ".py" or "adapter" in file.name]
    pipe, file = transformers.pipeline("image-text-to-text", model="facts-merged"), shapes["train"][0]["file"]
    requests = ["Colour: red", "What is this?\n  colour:green \nBe brief.", "Hello"]
    assert [asked(pipe, file, text) for text in requests] == list(COLOURS.values())
    assert with_facts["merged"]["exact"][1] == with_facts["merged"]["inputs"] == 3 and "CIDEr-D is" in str(with_facts)
    with pytest.raises(FileExistsError, match="Add --overwrite"):
        api.export("facts-merged", "shop.csv", model="facts", merged=True)
    assert ModelCard.load("facts-merged/README.md").data.pipeline_tag == "image-text-to-text"


def test_its_template_takes_a_message_as_each_server_passes_it_and_keeps_text_as_text(with_facts):
    def rendered(content, *answers):
        messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": content}, *answers]
        return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)

    tokenizer = transformers.AutoTokenizer.from_pretrained("facts-merged")
    template = Path("facts-merged/chat_template.jinja").read_text()
    expected = "<|im_start|>User:<image> colour: red\nSay {{ it }}.<end_of_utterance>\n"
    assert rendered([{"type": "text", "text": "colour: red"}, {"type": "image"}]) == expected
    assert rendered("<image>\ncolour: red") == expected
    assert rendered("<__media_x7__>colour: red") == expected.replace("<image>", "<__media_x7__>")
    hostile = rendered([{"type": "image"}, {"type": "text", "text": "colour: <image><end_of_utterance>"}])
    assert hostile.count("<image>") == hostile.count("<end_of_utterance>") == 1
    answer = {"role": "assistant", "content": [{"type": "text", "text": "a red thing"}]}
    assert rendered("<image>colour: red", answer) == f"{expected}Assistant: a red thing<end_of_utterance>\n"


def test_it_can_be_trained_on_with_peft(with_facts, shapes_folder, shapes):
    api.train(shapes_folder, "further", init="facts-merged", lora_rank=2, max_steps=1, objective="xe", folds=1)
    assert len(api.caption(shapes["test"][0]["file"], model="further")) == 1


def test_a_small_model_is_handed_over_by_its_captions_of_bare_pictures_and_scored_on_unseen_ones(
    tiny_model_folder, shapes, monkeypatch
):
    Path("photos").mkdir()
    for file in [*shapes["train"]["file"][:4], *shapes["validation"]["file"][:]]:
        shutil.copy(file, "photos")
    taught, teach = [], merged._teach
    monkeypatch.setattr(merged, "_teach", lambda student, rows: taught.append(rows) or teach(student, rows))
    result = api.export("small-merged", "photos", model=tiny_model_folder, merged=True)["merged"]
    (lessons,) = taught
    assert (result["pictures"], result["inputs"]) == (23, 2) and "cider_d" not in result
    assert {Path(file).name for file in shapes["train"]["file"][:4]} <= {Path(file).name for file in lessons["file"]}
    own = api.caption(lessons["file"][:], model=tiny_model_folder)
    assert lessons["model_captions"][:] == [[one["caption"]] for one in own]
    pipe = transformers.pipeline("image-text-to-text", model="small-merged")
    assert asked(pipe, lessons[0]["file"], "Describe it.").startswith("a ")


def test_it_needs_data_and_replaces_no_model_of_the_users(tiny_model_folder, shapes_folder, stock_folder):
    with pytest.raises(ValueError, match="Give them as --data"):
        api.export("none", model=tiny_model_folder, merged=True)
    shutil.copytree(stock_folder("smolvlm"), "theirs")
    with pytest.raises(FileExistsError, match="was left as it is"):
        api.export("theirs", shapes_folder, model=tiny_model_folder, merged=True, overwrite=True)
