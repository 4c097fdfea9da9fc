import json
import shutil

import pytest

import captioner
from trainers.validation import CIDER_AND_ROUGE, deciding_metric

FORM = "this product photo shows one item from our spring range on a plain white background under soft studio light"


@pytest.mark.parametrize(
    ("captions", "metric"),
    [
        ([f"a{row} b{row} on c{row}" for row in range(60)], "cider_d"),
        ([f"a{row} b{row} on c{row}" for row in range(4)], CIDER_AND_ROUGE),
        ([f"{FORM} in colour{row}" for row in range(60)], CIDER_AND_ROUGE),
        ([" ".join(f"w{row}x{word}" for word in range(40)) for row in range(60)], CIDER_AND_ROUGE),
    ],
)
def test_cider_decides_alone_only_where_it_can(captions, metric):
    assert deciding_metric([[caption] for caption in captions], "ptb") == metric


def test_long_alike_captions_keep_the_step_that_writes_them(shapes, tiny_backbone, tmp_path):
    (data := tmp_path / "data").mkdir()
    for number, file in enumerate(shapes["test"]["file"][:6]):
        shutil.copy(file, data / f"{number}.png")
        (data / f"{number}.txt").write_text(f"{FORM} {'and is sold in packs of two ' * 2}as item{number}")
    sizes = {"embedding_size": 32, "hidden_size": 64}
    settings = {"backbone": tiny_backbone, "objective": "xe", "architecture": sizes, "learning_rate": 0.01}
    result = captioner.train(data, tmp_path / "model", **settings, xe_epochs=150, eval_strategy="steps", eval_steps=10)
    (stage,) = json.loads((tmp_path / "model/training_record.json").read_text())["stages"]
    best = max(log["eval_rouge_l"] for log in stage["history"] if "eval_rouge_l" in log)
    assert result["validation"]["xe"]["rouge_l"] == best > 80 and "ROUGE-L, which is" in result["verdict"]
