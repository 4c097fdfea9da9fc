"""`captioner.train`"""

from pathlib import Path
from typing import Any

from caption_common.messages import quiet_transformers
from caption_common.options import take
from captioner.calls import Result, takes
from captioner.runs.settings import Settings, Shortcuts
from dataset_scripts.readers.items import ReadOptions


@takes(ReadOptions, Settings, Shortcuts)
def train(data: Any, output_dir: str | Path, **settings: Any) -> Result | None:
    """Trains a captioner with XE, and then SCST or GPC, into the model folder `output_dir`. Calling it again resumes.

    `data` is a folder, an annotation file, a Hub id, a `Dataset` or a `DatasetDict`. Any field of the trainers'
    arguments is a keyword too, as are a recipe's sections `architecture`, `decoding`, `xe` and `rl`.

    Returns the `model`'s path and each objective's `validation` scores; under a launcher, in the first process only.
    """
    from captioner.runs.layers import checked_layer
    from captioner.runs.run import run_training

    read_options, output = take(settings, ReadOptions), Path(output_dir)
    with quiet_transformers():
        record = run_training(data, read_options, output, checked_layer(settings))
    if record is None:
        return None
    validation = {stage["objective"]: stage["validation"].get("metrics", {}) for stage in record["stages"]}
    facts = {"decoding": record["model"]["decoding"], "skipped": record["run"]["skipped"], "url": record.get("url")}
    return Result({"model": str(output), "validation": validation, **facts}, _validation_table(record))


def _validation_table(record: dict[str, Any]) -> str:
    lines = [record["url"]] if "url" in record else []
    lines += [f"{'validation':<10} {'CIDEr-D':>8} {'BLEU-4':>8} {'ROUGE-L':>8}  step kept"]
    for stage in record["stages"]:
        if kept := stage["validation"]:
            scores = " ".join(f"{kept['metrics'][name]:8.1f}" for name in ("cider_d", "bleu_4", "rouge_l"))
            lines.append(f"{stage['objective'].upper():<10} {scores}  {kept['step']} of {stage['steps']}")
            lines[-1] += "" if kept["step"] else " (no later step did better)"
    lines.append(f"decoding: {record['model']['decoding']}")
    if skipped := [f"{count} in {split}" for split, count in record["run"]["skipped"].items() if count]:
        lines.append(f"unusable files skipped: {', '.join(skipped)}")
    return "\n".join(lines)
