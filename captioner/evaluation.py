"""`captioner.evaluate`"""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from caption_common.messages import quiet_transformers
from caption_common.options import option, take_all
from captioner.calls import Result, takes
from captioner.predictions.files import check_output_file, check_predictions_path, write_predictions
from captioner.predictions.pipelines import ModelOptions, load_pipeline
from captioner.predictions.scores import ScoringOptions, scored
from dataset_scripts.readers.items import ReadOptions
from dataset_scripts.tables.names import split_named

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class EvaluateOptions(ScoringOptions, ModelOptions):
    split: str | None = option(None, "test, validation or train (default: test, or else validation)", "NAME")
    max_inputs: int | None = option(None, "score N inputs, always the same ones", "N", least=1)
    skip_unusable: bool = option(False, "leave out files that cannot be read")
    write_predictions: Path | None = option(None, "write .json for the COCO server, or .jsonl", "FILE")
    calibrate: bool = option(False, "fit the model's confidence to the validation split, and save it in its folder")
    tag_file: str | None = option(None, "a parser's supertags, for MLAIC's tag accuracy", "FILE")


@takes(ReadOptions, EvaluateOptions)
def evaluate(data: Any, **keywords: Any) -> Result | None:
    """Captions a split of `data` with a `model`, and returns the scores, ×100.

    Returns None if there are no captions to score against, and under a launcher in all processes but the first.
    """
    read_options, own = take_all(keywords, ReadOptions, EvaluateOptions)
    args = EvaluateOptions(**own)
    if args.calibrate:
        if (
            len(args.model) != 1
            or not Path(args.model[0]).is_dir()
            or split_named(args.split or "val") != "validation"
            or not args.needs_references
        ):
            raise ValueError("--calibrate takes the folder of one --model, and the validation split's references.")
        args.split = "validation"
    if args.write_predictions:
        check_output_file(args.write_predictions, args.overwrite)
        check_predictions_path(args.write_predictions)
    with quiet_transformers():
        return _evaluate(load_pipeline(args), data, read_options, args)


def _evaluate(pipe: Any, source: Any, read_options: dict[str, Any], args: EvaluateOptions) -> Result | None:
    from accelerate import PartialState

    from captioner.runs.data import SUBSET_SEED
    from captioner.runs.scored_split import choose_split, model_to_score, validation_scoring
    from dataset_scripts.checking import require_usable
    from dataset_scripts.loading import to_datasets
    from dataset_scripts.readers.annotations import read_source
    from dataset_scripts.selection import keep_inputs
    from dataset_scripts.supertags import add_supertags
    from modeling_captioning.memory import CAPTIONING_ADVICE, BatchLimit
    from trainers.adapters.ensemble import EnsembleAdapter
    from trainers.adapters.rows import require_fitting_inputs, with_captions, workers_for
    from trainers.adapting import adapter_for
    from trainers.validation import FROM_TRAINING, validate, validation_loader

    adapter: Any = EnsembleAdapter(pipe.model) if len(args.model) > 1 else adapter_for(pipe.model)
    decoding = adapter.set_decoding(args.decoding())
    unneeded: dict[str, Any] = {} if getattr(pipe.model.config, "object_names", None) else {"instances": ["none"]}
    # `load_captions` would take a lone split for training data.
    own_split = split_named(str(source.split)) if hasattr(source, "column_names") and hasattr(source, "split") else None
    options, given = ReadOptions(**unneeded | read_options), {own_split: source} if own_split else source
    data = to_datasets(read_source(given, options, for_training=True, may_be_bare=not args.needs_references))
    require_fitting_inputs(pipe.model, data)
    training_run = adapter.record().get("run", {})
    if (twins := tuple(model_to_score(name, data, args.split, training_run) for name in args.model)) != args.model:
        twin_args = replace(args, model=twins)
        return _evaluate(load_pipeline(twin_args), source, read_options, twin_args)
    split, rows, train = choose_split(
        data, source, " and ".join(args.model) or "the model", args.split, training_run, bool(args.write_predictions)
    )
    rows = keep_inputs(rows, args.max_inputs, SUBSET_SEED)
    usable, skipped = require_usable(type(data)({split: rows}), args.skip_unusable)
    rows, scorable = usable[split], any(usable[split]["captions"][:])
    if scorable and args.needs_references:
        rows = with_captions(rows, split)
    elif args.needs_references and not args.write_predictions:
        raise ValueError(f"The {split} split has no captions to score against. Add --write-predictions FILE.")
    # A parser spells its tags differently from the bundled tagger, so a model is measured against its own source.
    from_parser = training_run.get("settings", {}).get("tag_file")
    if scorable and getattr(pipe.model.config, "tag_names", None) and (args.tag_file or not from_parser):
        rows, _ = add_supertags(rows, args.tag_file)

    encoded = adapter.encode(rows)
    workers = workers_for(encoded, pipe.model.device)
    loader = validation_loader(encoded, args.batch_size, adapter.has_extra_tasks, num_workers=workers)
    found = validate(adapter, loader, BatchLimit("Captioning", CAPTIONING_ADVICE))
    if args.calibrate and PartialState().num_processes > 1:
        raise ValueError("--calibrate takes a moment in one process. Run it without a launcher.")
    if not PartialState().is_main_process:
        return None
    ids = rows["id"][:]
    if args.write_predictions:
        write_predictions(args.write_predictions, ids, found.captions)
        logger.info("Wrote %d predictions to %s.", len(ids), args.write_predictions)
    if args.needs_references and not scorable:
        return None
    tasks = {name: round(value, 2) for name, value in found.metrics.items() if name != "loss"}
    extra = {"split": split, "skipped": skipped[split], "decoding": decoding, **tasks}
    if split == "validation" and train and training_run and not args.frequencies:
        args.scoring_tokenizer, args.frequencies = validation_scoring(rows, train, training_run, args.scoring_tokenizer)
        if args.frequencies:
            extra["document_frequencies"] = FROM_TRAINING
    if args.calibrate:
        _calibrate(adapter, Path(args.model[0]), train, encoded, args.scoring_tokenizer)
    training = [caption for own in train["captions"][:] for caption in own] or None if train else None
    return scored(
        args, ids, rows["file"][:], found.captions, rows["captions"][:], training_captions=training, extra=extra
    )


def _calibrate(adapter: Any, folder: Path, train: Any, validation: Any, tokenizer: str) -> None:
    from caption_common.atomic import new_file
    from caption_metrics.scoring import choose_tokenizer
    from dataset_scripts.selection import keep_inputs
    from modeling_captioning.model_folder import CALIBRATION_NAME
    from trainers.calibration import TRAINING_INPUTS, calibrate, has_confidence

    if not has_confidence(adapter) or not train or adapter.model.ngram_frequencies() is None:
        raise ValueError("--calibrate needs a trained model of this package's own, and data with a training split.")
    tokenizer = choose_tokenizer(tokenizer, [text for own in validation.captions for text in own])
    calibrate(adapter, adapter.encode(keep_inputs(train, TRAINING_INPUTS, seed=0)), validation, tokenizer)
    with new_file(folder / CALIBRATION_NAME) as partial:
        partial.write_bytes(adapter.model.calibration().to_bytes())
    logger.info("Wrote %s.", folder / CALIBRATION_NAME)
