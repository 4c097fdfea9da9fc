import os
import stat
import sys
from pathlib import Path

import pytest

from captioner.predictions.pipelines import pipeline
from dataset_scripts.cache import folder_of_views
from trainers import CaptionTrainer, CaptionTrainingArguments, StockCaptioner

OLD_TRANSFORMERS = """
import sys, transformers
from transformers import AutoModel, AutoProcessor
sys.modules["transformers"].__version__ = "4.57.1"
for auto_class in (AutoModel, AutoProcessor):
    try:
        auto_class.from_pretrained(sys.argv[1], trust_remote_code=True)
    except ImportError as error:
        print(error)
"""


def train(model, shapes, folder, resume=False, **settings):
    args = CaptionTrainingArguments(str(folder), save_steps=1, **settings)
    trainer = CaptionTrainer(model, args, train_dataset=shapes["train"], eval_dataset=shapes["test"])
    trainer.train(resume)
    return trainer


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes")
def test_files_follow_the_umask(tiny_model_folder, stock_folder, shapes, tmp_path):
    stock = stock_folder("git")
    former = os.umask(0o027)
    try:
        train(tiny_model_folder, shapes, tmp_path / "run", max_steps=1).save_model()
        pipeline(tiny_model_folder).save_pretrained(tmp_path / "saved")
        StockCaptioner(stock, lora_rank=2, merge_lora=False).save_pretrained(tmp_path / "adapter")
    finally:
        os.umask(former)
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.rglob("*") if file.is_file()} == {0o640}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_no_checkpoint_is_deleted_while_it_is_mapped(tiny_model_folder, shapes, tmp_path, monkeypatch):
    from trainers import resumable

    train(tiny_model_folder, shapes, tmp_path, max_steps=1)
    mapped, remove = [], resumable.remove_folder

    def watch(folder):
        mapped.append(f"{folder}/" in Path("/proc/self/maps").read_text())
        remove(folder)

    monkeypatch.setattr(resumable, "remove_folder", watch)
    train(tiny_model_folder, shapes, tmp_path, resume=True, max_steps=3, eval_strategy="steps", eval_steps=3)
    assert mapped == [False, False]


def test_views_are_copied_where_links_are_not_allowed(shapes, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("A required privilege is not held by the client")

    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path))
    monkeypatch.setattr(Path, "symlink_to", refuse)
    files = shapes["test"]["file"][:2]
    copies = sorted(Path(folder_of_views(files)).iterdir())
    assert [copy.read_bytes() for copy in copies] == [Path(file).read_bytes() for file in files]


def test_too_old_a_transformers_is_named(python, tiny_model_folder, tmp_path):
    result = python("-c", OLD_TRANSFORMERS, tiny_model_folder, HF_HOME=str(tmp_path))
    assert result.stdout.count("needs transformers 5.10 or later, and 4.57.1 is installed") == 2, result.stderr
