"""`captioner.train`"""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from caption_common.messages import quiet_transformers
from caption_common.options import flag, option, take
from caption_common.progress import run_display
from captioner.calls import Result, takes
from captioner.runs.settings import Settings, Shortcuts
from dataset_scripts.readers.items import ReadOptions

logger = logging.getLogger(__name__)


@dataclass
class TrainOptions:
    verbose: bool = option(False, "also print the trainers' logs: losses, rewards and each validation")
    public: bool = option(False, "with --push-to-hub, let anyone read the model")


@takes(ReadOptions, Settings, Shortcuts, TrainOptions)
def train(
    data: Any = None, output_dir: str | Path | None = None, *, texts: Any = None, **settings: Any
) -> Result | None:
    """Trains a captioner, and writes its model folder. Calling it again resumes.

    Args:
        data: A folder, an annotation file, a Hub id, a `Dataset`, a `DatasetDict`, or a list of those.
        output_dir: Becomes the model folder.
        texts: Sentences that have no pictures: a file, a list or a `Dataset`.
        settings: The keywords below, any field of the trainers' arguments, and a recipe's sections `architecture`,
            `decoding`, `text`, `xe` and `rl`. `reward_funcs` and `reward_weights` are those of the trainers.

    Returns:
        The `model`'s path, each stage's `validation` scores and a `verdict` in words. Under a launcher, None in all
        processes but the first.
    """
    from captioner.runs.data import read_data
    from captioner.runs.run import run_training
    from captioner.runs.user_settings import UserSettings
    from captioner.runs.verdict import verdict
    from trainers.rewards import reward_spec

    if output_dir is None or (data is None and texts is None):
        raise ValueError("Training needs an --output-dir, and --data, --texts or both.")
    read_options, output = take(settings, ReadOptions), Path(output_dir)
    if data is None and (unused := read_options.keys() - {"encoding"}):
        raise ValueError(f"{flag(min(unused))} would have no effect: it is for --data. Leave it out.")
    if (reward_funcs := settings.pop("reward_funcs", None)) is not None:
        if settings.get("reward") is not None:
            raise ValueError("Give reward_funcs or reward, not both.")
        settings["reward"] = reward_spec(reward_funcs, settings.pop("reward_weights", None))
    own = TrainOptions(**take(settings, TrainOptions))
    given = _with_visibility(UserSettings.of(settings), own.public)
    if texts is not None:
        given = replace(given, flags=given.flags | {"sentences": "alone" if data is None else "first"})
    with quiet_transformers(), run_display(own.verbose, draws=not given.values["xe"].get("disable_tqdm")):
        record = run_training(given, partial(read_data, data, texts, read_options, given.values), output)
    if record is None:
        return None
    run = record["run"]
    record["stages"] = record["stages"][run.get("earlier_stages", 0) :]
    words = verdict(record, record["validation_ids"], record["references"])
    logger.info("\n%s\n", words)
    validation = {stage["objective"]: stage["validation"].get("metrics", {}) for stage in record["stages"]}
    facts = {"decoding": record["model"]["decoding"], "skipped": record["run"]["skipped"], "url": record.get("url")}
    return Result(
        {"model": str(output), "validation": validation, "verdict": words, **facts}, _validation_table(record)
    )


def _with_visibility(given: Any, public: bool) -> Any:
    """A recipe may be somebody else's, so only the command itself can make a model public."""
    if public and (given.flags.get("hub_private_repo") or not given.values["xe"].get("push_to_hub")):
        raise ValueError("--public needs --push-to-hub, and no --hub-private-repo.")
    asked = False if public else given.flags.get("hub_private_repo", True)
    if asked and given.values["xe"].get("hub_private_repo") is False:
        raise ValueError("A recipe cannot make a model public. Add --public, or take hub_private_repo out of it.")
    return replace(given, flags=given.flags | {"hub_private_repo": asked})


def _validation_table(record: dict[str, Any]) -> str:
    from trainers.validation import FROM_TRAINING

    lines = [record["url"]] if "url" in record else []
    if any(stage["validation"] for stage in record["stages"]):
        lines += [f"{'validation':<10} {'CIDEr-D':>8} {'BLEU-4':>8} {'ROUGE-L':>8}  step kept"]
    for stage in record["stages"]:
        if kept := stage["validation"]:
            scores = " ".join(f"{kept['metrics'][name]:8.1f}" for name in ("cider_d", "bleu_4", "rouge_l"))
            name = stage["objective"].upper() + (" again" if "labelled_by" in stage["data"] and len(lines) > 1 else "")
            lines.append(f"{name:<10} {scores}  {kept['step']} of {stage['steps']}")
            lines[-1] += "" if kept["step"] else " (discarded)"
    lines.append(f"decoding: {record['model']['decoding']}")
    if "df:stored" in record["stages"][-1]["validation"].get("signature", ""):
        lines.append(f"document frequencies: {FROM_TRAINING}")
    if skipped := [f"{count} in {split}" for split, count in record["run"]["skipped"].items() if count]:
        lines.append(f"unusable files skipped: {', '.join(skipped)}")
    return "\n".join(lines)
