"""The commands on models of transformers, and the folders that they write."""

import itertools
import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

from tests.flags import overridden
from trainers import CaptionTrainer, CaptionTrainingArguments, GPCTrainer, GPCTrainingArguments, SCSTTrainer

QUICK = ["--xe-epochs", 1, "--learning-rate", 0.01, "--rl-learning-rate", 0.003, "--no-keep-best-model"]
QUICK += ["--train-inputs", 16, "--validation-inputs", 4]


@pytest.fixture
def train(captioner, shapes_folder, stock_folder, tmp_path):
    def run(family, *flags, output="model"):
        words = ["--data", shapes_folder, "--init", stock_folder(family), "--output-dir", tmp_path / output]
        return captioner("train", *overridden(words, flags))

    return run


def captions_of(captioner, folder, files, *flags):
    result = captioner("caption", "--model", folder, "--json", *files, *flags)
    assert result.status == 0, result.err
    return [json.loads(line)["caption"] for line in result.out.splitlines()]


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """XE learns each picture's likeliest caption, one word. The rarer, longer one has the higher CIDEr-D."""
    folder, rows = tmp_path_factory.mktemp("colours"), []
    for split, count in {"train": 6, "validation": 1, "test": 2}.items():
        for name, _ in itertools.product(["red", "green", "blue", "yellow"], range(count)):
            picture = Image.new("RGB", (128, 128), name)
            picture.paste("grey", (x := 3 * len(rows), 60, x + 6, 66))  # Or they would all be copies.
            picture.save(folder / (file := f"{len(rows)}.png"))
            captions = [name] * 4 + [f"a {name} circle a {name} square"] * 3
            rows.append({"file_name": file, "captions": captions, "split": split})
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def test_xe_and_then_rl_raise_the_score_and_the_folder_is_stock(train, captioner, family, colours, tmp_path, run_card):
    flags = ["--xe-epochs", 10, "--learning-rate", 0.01, "--rl-epochs", 30, "--rl-learning-rate", 0.001]
    result = train(
        family, *flags, "--data", colours, "--batch-size", 24, "--eval-strategy", "steps", "--eval-steps", 0.999
    )
    assert result.status == 0, result.err
    folder = tmp_path / "model"
    for stage in json.loads((folder / "training_record.json").read_text())["stages"]:
        start = next(log["eval_cider_d"] for log in stage["history"] if "eval_cider_d" in log)
        assert stage["validation"]["metrics"]["cider_d"] > start + 30

    assert "auto_map" not in json.loads((folder / "config.json").read_text())
    assert not [file for file in folder.iterdir() if file.suffix in (".py", ".bin", ".pt")]
    assert not [file.name for file in folder.glob("*.json") if str(tmp_path.parent) in file.read_text()]
    files = sorted(colours.glob("3*.png"))
    captions = captions_of(captioner, folder, files)
    assert all(captions) and run_card(folder, files[:2]) == captions[:2]
    if family != "chat":
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        pixels = transformers.AutoImageProcessor.from_pretrained(folder)([*map(Image.open, files)], return_tensors="pt")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        written = tokenizer.batch_decode(model.generate(**pixels), skip_special_tokens=True)
        assert [text.strip() for text in written] == captions

    scored = captioner("evaluate", "--model", folder, "--data", colours, "--json", "--metrics", "cider_d")
    assert json.loads(scored.out)["count"] == 8 and json.loads(scored.out)["decoding"] == "greedy"


@pytest.mark.parametrize("family", ["blip", "git", "encoder-decoder", "chat", "blip-2"])
def test_the_prompt_and_the_decoding_are_saved(train, captioner, family, shapes, tmp_path, run_card):
    (tmp_path / "beams.yaml").write_text("decoding: {num_beams: 3, no_repeat_ngram_size: 2}")
    prompt = 'a "red" ```\n\''
    assert train(family, *QUICK, "--prompt", prompt, "--recipe", tmp_path / "beams.yaml").status == 0
    folder, files = tmp_path / "model", shapes["test"]["file"][:2]
    captions = captions_of(captioner, folder, files)
    assert run_card(folder, files) == captions
    best = json.loads(captioner("caption", "--model", folder, "--json", "--num-captions", 3, files[0]).out)
    assert best["caption"] == captions[0] and len(best["candidates"]) == 3
    other = captioner("caption", "--model", folder, "--json", "--num-captions", 3, files[0], "--prompt", "blue")
    assert json.loads(other.out)["score"] != best["score"]


@pytest.mark.on_cpu
def test_lora_trains_little_and_both_ways_of_saving_agree(
    train, captioner, family, stock_folder, shapes, tmp_path, run_card
):
    for output, flag in (("whole", "--merge-lora"), ("adapter", "--no-merge-lora")):
        result = train(family, *QUICK, "--objective", "xe", "--lora-rank", 2, flag, output=output)
        assert result.status == 0, result.err
    whole, adapter, files = tmp_path / "whole", tmp_path / "adapter", shapes["test"]["file"][:2]
    assert not (adapter / "model.safetensors").exists() and not (whole / "adapter_config.json").exists()
    start, merged = (safetensors.torch.load_file(own / "model.safetensors") for own in (stock_folder(family), whole))
    changed = [name for name in start if not start[name].equal(merged[name])]
    assert merged.keys() == start.keys() and changed
    assert not [name for name in changed if "embed" in name or "wte" in name or "vision_model" in name]
    captions = captions_of(captioner, whole, files)
    assert captions == captions_of(captioner, adapter, files) == run_card(adapter, files)

    words = ["--data", files[0].rpartition("/")[0], "--init", adapter, "--output-dir", tmp_path / "rl", *QUICK[4:]]
    result = captioner("train", *words)
    assert result.status == 0, result.err
    record = json.loads((tmp_path / "rl" / "training_record.json").read_text())
    assert [stage["objective"] for stage in record["stages"]] == ["xe", "xe", "gpc"]
    before, after = ((own / "adapter_model.safetensors").read_bytes() for own in (adapter, tmp_path / "rl"))
    assert before != after and len(before) == len(after)


def test_a_model_in_memory_goes_from_trainer_to_trainer(stock_folder, shapes, tmp_path):
    import peft

    folder = stock_folder("encoder-decoder")
    model = peft.get_peft_model(
        transformers.AutoModelForImageTextToText.from_pretrained(folder),
        peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True),
    )
    pair = transformers.AutoImageProcessor.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    data = {"train_dataset": shapes["train"], "processing_class": pair}
    CaptionTrainer(model, CaptionTrainingArguments(str(tmp_path / "xe"), max_steps=1), **data).train()
    trainer = GPCTrainer(model, GPCTrainingArguments(str(tmp_path / "gpc"), max_steps=1), **data)
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    assert "with XE and then GPC" in (tmp_path / "saved" / "README.md").read_text()
    assert (tmp_path / "saved" / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("flags", [["--kl-weight", 0.1], ["--lora-rank", 2]], ids=["whole", "lora"])
def test_a_stopped_run_resumes_to_the_same_weights(train, tmp_path, monkeypatch, flags):
    flags = [*QUICK, "--rl-epochs", 2, "--save-steps", 1, *flags]
    assert train("git", *flags, output="straight").status == 0
    real, calls = SCSTTrainer._score, []

    def stopping(*args):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(SCSTTrainer, "_score", stopping)
    assert train("git", *flags).status == 130
    assert "Resuming" in train("git", *flags).err and len(calls) == 5
    weights = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("straight", "model")]
    assert weights[0] == weights[1]


def test_two_processes_keep_the_same_weights(python, stock_folder, shapes_folder, tmp_path):
    script = tmp_path / "ranks.py"
    script.write_text("""
import sys, torch
from caption_cli.main import main
from trainers import CaptionTrainer
real = CaptionTrainer.train
def train(self, *args, **kwargs):
    start = torch.cat([weight.detach().flatten() for weight in self.model.parameters()])
    real(self, *args, **kwargs)
    first, second = self.accelerator.gather(torch.cat([w.detach().flatten() for w in self.model.parameters()])[None])
    assert first.equal(second) and not first.equal(start)
    print("agree")
CaptionTrainer.train = train
for name, flags in [(sys.argv[1], ["--lora-rank", "2"]), (sys.argv[2], ["--num-samples", "2"])]:
    assert main(["train", "--init", name, "--output-dir", name.rpartition("/")[2], *flags, *sys.argv[3:]]) == 0
""")
    folders = stock_folder("chat"), stock_folder("blip")
    result = python(script, *folders, "--data", shapes_folder, *QUICK, processes=2, cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.count("agree") == 8
    assert [
        stage["processes"] for stage in json.loads((tmp_path / "chat/training_record.json").read_text())["stages"]
    ] == [2, 2]


def test_a_study_and_its_report_take_such_a_model(captioner, stock_folder, shapes_folder, tmp_path):
    words = ["--data", shapes_folder, "--init", stock_folder("git"), "--output-dir", tmp_path / "study", *QUICK]
    grid = ["--captions", 1, "--seeds", 1, "--trials", 1, "--noise-batches", 1, "--lora-rank", 2]
    result = captioner("study", *words, *grid)
    assert result.status == 0, result.err
    assert [line.split()[2] for line in result.out.splitlines()[1:4]] == ["XE", "SCST", "GPC"]
    assert captioner("report", tmp_path / "study").status == 0
    assert (tmp_path / "study/report/variance.png").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--backbone", "microsoft/resnet-50"], "--init brings its own"),
        (["--model", "mlaic"], "is a model of transformers"),
        (["--no-merge-lora"], "no adapter to save"),
        (["--recipe", "few-captions"], "is a model of transformers"),
        (["--image-processor", "{tiles: 1}"], "has no setting tiles"),
        (["--prompt", "[SEP]"], "special token"),
    ],
)
def test_settings_that_do_not_fit_are_refused(train, tmp_path, flags, message):
    result = train("git", *flags)
    assert result.status == 2 and message in result.err and not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "processor_config.json").unlink(), "Cannot load the processor"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "Cannot load the model"),
        (lambda folder: safetensors.torch.save_file({"a": torch.ones(1)}, folder / "model.safetensors"), "lacks"),
        (lambda folder: transformers.GPT2Config().save_pretrained(folder), "of type 'gpt2'"),
    ],
)
def test_a_folder_that_cannot_be_served_is_refused(captioner, stock_folder, shapes_folder, tmp_path, damage, message):
    damage(folder := shutil.copytree(stock_folder("git"), tmp_path / "start"))
    result = captioner("train", "--data", shapes_folder, "--init", folder, "--output-dir", tmp_path / "model")
    assert result.status == 2 and message in result.err and not (tmp_path / "model").exists()


def test_our_own_models_refuse_what_is_for_stock_ones(captioner, tiny_model_folder, shapes_folder, shapes, tmp_path):
    trained = captioner("train", "--data", shapes_folder, "--output-dir", tmp_path, "--lora-rank", 2)
    captioned = captioner("caption", "--model", tiny_model_folder, "--prompt", "a", shapes["test"][0]["file"])
    assert "or a model of transformers" in trained.err and "take no prompt" in captioned.err
