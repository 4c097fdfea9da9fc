import json
import re
import shutil

import pytest

from captioner.predictions.pipelines import pipeline
from model_cards.card import as_text
from modeling_captioning.anonymous import without_names
from tests.paths import RELEASED
from trainers import CaptionTrainer, CaptionTrainingArguments, StockCaptioner

# Runs where none of our packages, and no `av`, can be imported.
ELSEWHERE = """
import json, sys
sys.modules.update(dict.fromkeys(
    ["modeling_captioning", "trainers", "dataset_scripts", "model_cards", "caption_metrics", "caption_cli", "av"]
))
import transformers
{snippet}
files, found = json.loads(sys.argv[1]), {{}}
trusted = {{"trust_remote_code": True}}
for source in sys.argv[2:]:
    own = transformers.pipeline("image-captioning", model=source, **trusted)
    stock = transformers.pipeline("image-text-to-text", model=source, **trusted)
    model = transformers.AutoModel.from_pretrained(source, **trusted)
    processor = transformers.AutoProcessor.from_pretrained(source, **trusted)
    model.save_pretrained("saved-again")
    again = transformers.pipeline("image-captioning", model="saved-again", **trusted)
    found[source] = [
        [result[0]["generated_text"] for result in own(files)],
        [stock(file, text="")[0]["generated_text"] for file in files],
        processor.batch_decode(model.generate(**processor(images=files))),
        [result[0]["generated_text"] for result in again(files)],
    ]
print(json.dumps(found))
"""


def captions(model, files, **options):
    return [result[0]["generated_text"] for result in pipeline(model, **options)(files)]


def model_files(folder):
    return {path.name for path in folder.iterdir() if path.is_file()}


def test_pushed_and_moved_models_caption_alike_without_the_package(
    hub, captioner, python, tiny_model_folder, make_model, shapes, tmp_path
):
    files, mlaic = shapes["test"]["file"][:], make_model("mlaic", shapes["train"]["captions"])
    assert captioner("push", "--model", tiny_model_folder, "--hub-model-id", "user/lstm").status == 0
    mlaic.push_to_hub("user/mlaic")
    transformer = make_model("transformer", shapes["train"]["captions"])
    transformer.push_to_hub("user/transformer")
    shutil.copytree(tiny_model_folder, tmp_path / "moved")
    shutil.copy(files[0], tmp_path / "photo.jpg")
    snippet = re.search(r"```python\n(.*?)```", hub.files("user/lstm")["README.md"].decode(), re.DOTALL)[1]
    assert 'model="user/lstm"' in snippet

    names = ["user/lstm", "user/mlaic", "user/transformer", "moved"]
    result = python("-c", ELSEWHERE.format(snippet=snippet), json.dumps(files), *names, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    printed, found = result.stdout.splitlines()
    lstm = captions(tiny_model_folder, files)
    assert printed == lstm[0] and len(set(lstm)) > 1
    assert json.loads(found) == {
        "user/lstm": [lstm] * 4,
        "user/mlaic": [captions(mlaic, files)] * 4,
        "user/transformer": [captions(transformer, files)] * 4,
        "moved": [lstm] * 4,
    }


@pytest.mark.parametrize("pusher", ["model", "pipeline", "trainer", "command"])
def test_the_model_folder_and_nothing_else_goes_to_a_private_branch(
    hub, captioner, tiny_model_folder, shapes, tmp_path, pusher
):
    folder = shutil.copytree(tiny_model_folder, tmp_path / "model")
    for name in ("secret.py", "holiday.jpg", "checkpoint-5/optimizer.pt", "xe/config.json"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("private")
    if pusher == "command":
        captioner("push", "--model", folder, "--hub-model-id", "user/mine", "--private", "--revision", "trial")
    elif pusher == "trainer":
        args = CaptionTrainingArguments(
            str(folder), hub_model_id="user/mine", hub_private_repo=True, hub_revision="trial"
        )
        CaptionTrainer(folder, args).push_to_hub()
    else:
        loaded = pipeline(folder)
        (loaded if pusher == "pipeline" else loaded.model).push_to_hub("user/mine", private=True, revision="trial")
    assert hub.repos["user/mine"]["private"] and hub.files("user/mine") == {}
    assert hub.files("user/mine", "trial").keys() == model_files(tiny_model_folder)
    files = shapes["test"]["file"][:]
    assert captions("user/mine", files, revision="trial") == captions(folder, files)


def test_a_trainer_pushes_when_it_ends(hub, tiny_model_folder, shapes, tmp_path):
    args = CaptionTrainingArguments(str(tmp_path / "further"), max_steps=2, save_steps=1, push_to_hub=True)
    CaptionTrainer(tiny_model_folder, args, train_dataset=shapes["train"], eval_dataset=shapes["validation"]).train()
    assert hub.files("user/further").keys() == model_files(tiny_model_folder)
    assert len(json.loads(hub.files("user/further")["training_record.json"])["stages"]) == 2


@pytest.fixture
def train_and_push(captioner, tiny_model_folder, shapes_folder, tmp_path):
    flags = ["--data", shapes_folder, "--init", tiny_model_folder, "--output-dir", tmp_path / "model", "--max-steps", 1]
    return lambda *more: captioner("train", *flags, "--push_to_hub", "--hub_model_id", "user/trained", *more)


def test_a_failed_push_loses_nothing(hub, train_and_push, tmp_path):
    hub.refuses_commits = True
    failed = train_and_push("--hub-token", "hf_stand_in")
    assert failed.status == 2 and "captioner push --model" in failed.err
    hub.refuses_commits = False
    again = train_and_push()
    assert again.status == 0 and "GPC step" not in again.err
    assert hub.files("user/trained")["model.safetensors"] == (tmp_path / "model/model.safetensors").read_bytes()
    assert not any(b"hf_stand_in" in content for content in hub.files("user/trained").values())


def test_a_model_of_transformers_is_pushed_and_pulled(hub, captioner, stock_folder, shapes_folder, shapes, tmp_path):
    flags = ["--init", stock_folder("git"), "--objective", "xe", "--max-steps", 1, "--prompt", "a", "--lora-rank", 2]
    assert captioner("train", "--data", shapes_folder, "--output-dir", tmp_path / "model", *flags).status == 0
    with (tmp_path / "model/README.md").open("a") as card:
        card.write("My own line.")
    result = captioner("push", "--model", tmp_path / "model", "--hub-model-id", "someone/git")
    assert result.status == 0, result.err
    pushed = hub.files("someone/git")
    assert set(pushed) == model_files(tmp_path / "model") and b'"someone/git"' in pushed["README.md"]
    assert pushed["README.md"].endswith(b"My own line.")
    for name in ("model.safetensors", "generation_config.json"):
        assert pushed[name] == (tmp_path / "model" / name).read_bytes()
    record = json.loads((tmp_path / "model/training_record.json").read_bytes())
    assert json.loads(pushed["training_record.json"]) == without_names(record)
    local, pulled = (
        captioner("caption", "--model", model, shapes["test"][0]["file"])
        for model in (tmp_path / "model", "someone/git")
    )
    assert local.out == pulled.out and pulled.status == 0

    flags += ["--no-merge-lora", "--output-dir", tmp_path / "adapter"]
    assert captioner("train", "--data", shapes_folder, *flags).status == 0
    assert "a folder of this machine" in captioner("push", "--model", tmp_path / "adapter").err


USERS_OWN = dict.fromkeys(
    [".gitattributes", "LICENSE", "cat.jpg", "app.py", "probe.safetensors", "v1/config.json"], b""
)


def test_one_commit_leaves_exactly_the_new_model(hub, captioner, stock_folder, tiny_model_folder, shapes):
    base = {file.name: file.read_bytes() for file in stock_folder("git").iterdir()}
    hub.add("user/base", base)
    hub.add("user/mine", USERS_OWN, private=True)
    StockCaptioner("user/base", lora_rank=2, merge_lora=False).push_to_hub("user/mine")
    assert "adapter_config.json" in hub.files("user/mine")
    old = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "seen_inputs.safetensors"]
    hub.files("user/mine").update(dict.fromkeys([*old, "tag_dictionary.safetensors"], b"old"))

    assert captioner("push", "--model", tiny_model_folder, "--hub-model-id", "user/mine").status == 0
    assert hub.files("user/mine").keys() == model_files(tiny_model_folder) | USERS_OWN.keys()
    picture = shapes["test"][0]["file"]
    assert captioner("caption", "--model", "user/mine", picture).out.endswith(
        captions(tiny_model_folder, [picture])[0] + "\n"
    )

    # Release 0.1 had modules of other names.
    hub.files("user/mine")["beam_search.py"] = b""
    hub.files("user/mine")["modeling_base.py"] += b"from .beam_search import search\n"
    StockCaptioner("user/base").push_to_hub("user/mine")
    assert hub.files("user/mine").keys() == base.keys() | USERS_OWN.keys()
    assert hub.commits == ["user/mine"] * 3


def test_an_old_calibration_and_card_do_not_pass_for_the_new_models(hub, tiny_model_folder, make_model, shapes):
    pipeline(tiny_model_folder).push_to_hub("user/mine")
    described = {"calibration.safetensors", "README.md", "training_record.json"}
    assert described < hub.files("user/mine").keys()
    untrained = make_model("lstm", shapes["train"]["captions"])
    untrained.push_to_hub("user/mine")
    assert not described & hub.files("user/mine").keys()
    hub.files("user/mine")["README.md"] = b"The user wrote this."
    untrained.push_to_hub("user/mine")
    before = set(hub.files("user/mine"))
    untrained.processor.push_to_hub("user/mine")
    assert hub.files("user/mine").keys() == before > {"README.md", "model.safetensors"}


@pytest.mark.parametrize("pusher", ["command", "model", "trainer"])
def test_the_names_in_a_released_model_stay_at_home(hub, captioner, tmp_path, pusher):
    folder = shutil.copytree(RELEASED / "v1-lstm", tmp_path / "model")
    link = "https://example.org/patients/1.png?X-Amz-Signature=f00d"
    for name, spelling in {"training_record.json": link, "README.md": as_text(link)}.items():
        text = (folder / name).read_text(encoding="utf-8")
        (folder / name).write_text(text.replace("validation-0000.png", spelling), encoding="utf-8")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    if pusher == "command":
        notice = captioner("push", "--model", folder).err
        assert all(part in notice for part in ("example captions", "n-gram table", "fingerprints"))
    elif pusher == "model":
        pipeline(folder).model.push_to_hub("model", tags=["mine"])
    else:
        CaptionTrainer(folder, CaptionTrainingArguments(str(folder))).push_to_hub()
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
    for name in ("README.md", "training_record.json"):
        pushed = hub.files("user/model")[name].decode()
        assert "a red triangle to the left" in pushed and not re.search(r"\.png|patients|shapes", pushed)
