import math
from types import SimpleNamespace

import numpy as np
import pytest

from caption_metrics import evaluate_module_path, make_compute_metrics, score

VOCABULARY = ["<pad>", "a", "dog", "cat", "runs", "sleeps"]


class Words:
    def batch_decode(self, rows, skip_special_tokens):
        return [" ".join(VOCABULARY[number] for number in row if number or not skip_special_tokens) for row in rows]


def numbers_only(result):
    return {name: value for name, value in result.items() if name not in ("count", "signature")}


def test_evaluate_loads_every_module_offline(fake_java):
    import evaluate

    fake_java("for line in sys.stdin: print('2 ' * 23, flush=True)")
    predictions, references = ["A dog runs.", "a cat"], [["a dog runs fast", "dogs"], ["The cat."]]
    modules = {name: evaluate.load(evaluate_module_path(name)) for name in ("bleu", "rouge_l", "cider_d", "meteor")}
    for name, module in modules.items():
        assert module.compute(predictions=predictions, references=references) == score(predictions, references, name)
    cider = modules["cider_d"]
    for prediction in predictions:
        cider.add(prediction=prediction, reference="a dog")
    assert cider.compute(per_item=True) == score(predictions, [["a dog"]] * 2, "cider_d", per_item=True)
    combined = evaluate.combine([modules["rouge_l"], cider]).compute(predictions=predictions, references=references)
    assert {"rouge_l", "cider_d"} <= combined.keys()


def test_an_unknown_module_is_refused():
    with pytest.raises(ValueError, match="choose from bleu"):
        evaluate_module_path("base")


@pytest.mark.parametrize(
    ("labels", "given", "references"),
    [
        ([[1, 2, -100], [3, 5, 0]], None, [["a dog"], ["cat sleeps"]]),
        ([[[1, 2], [2, 4]], [[3, 5], [-100, -100]]], None, [["a dog", "dog runs"], ["cat sleeps"]]),
        (None, [["A dog!", "Dogs"], ["A cat."]], [["A dog!", "Dogs"], ["A cat."]]),
    ],
)
def test_compute_metrics_decodes_predictions_and_labels(labels, given, references):
    output = SimpleNamespace(predictions=(np.array([[1, 2, 4], [1, 3, -100]]),), label_ids=labels)
    expected = score(["a dog runs", "a cat"], references, ["bleu", "rouge_l", "cider_d"])
    assert make_compute_metrics(Words(), given)(output) == numbers_only(expected)


def test_logits_are_refused():
    with pytest.raises(ValueError, match="predict_with_generate"):
        make_compute_metrics(Words())(SimpleNamespace(predictions=np.zeros((2, 3, 6)), label_ids=None))


def test_a_dying_java_does_not_end_a_training_run(tmp_path, fake_java, caplog):
    import torch
    from transformers import Trainer, TrainingArguments

    class Echo(torch.nn.Linear):
        def forward(self, labels):
            return {"loss": self.weight.sum(), "captions": labels}

    fake_java("sys.exit(1)")
    rows = [{"labels": torch.tensor(ids)} for ids in ([1, 2, 4], [1, 3, 5])]
    settings = TrainingArguments(tmp_path, max_steps=2, eval_strategy="steps", eval_steps=1, use_cpu=True, report_to=[])
    compute_metrics = make_compute_metrics(Words(), metrics=["rouge_l", "meteor"])
    trainer = Trainer(Echo(1, 1), settings, train_dataset=rows, eval_dataset=rows, compute_metrics=compute_metrics)
    trainer.train()
    evaluations = [entry for entry in trainer.state.log_history if "eval_rouge_l" in entry]
    assert [(entry["eval_rouge_l"], math.isnan(entry["eval_meteor"])) for entry in evaluations] == [(100, True)] * 2
    assert "METEOR is NaN" in caplog.text
