"""`captioner.evaluate`"""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from caption_common.messages import quiet_transformers
from caption_common.options import flag, option, take_all
from caption_metrics import Facts
from captioner.calls import Result, takes
from captioner.predictions.pipelines import ModelOptions, load_pipeline
from captioner.predictions.reading import check_predictions_path, write_predictions
from captioner.predictions.scores import ScoringOptions, scored
from captioner.predictions.user_files import check_output_file
from dataset_scripts.readers.items import ReadOptions
from dataset_scripts.schema import facts_of
from dataset_scripts.tables.names import split_named

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class EvaluateOptions(ScoringOptions, ModelOptions):
    split: str | None = option(None, "test, validation or train (default: the first that has unseen inputs)", "NAME")
    max_inputs: int | None = option(None, "score N inputs, always the same ones", "N", least=1)
    whole_split: bool = option(False, "also score the inputs that the model has learnt from, and count them")
    skip_unusable: bool = option(False, "leave out files that cannot be read")
    write_predictions: Path | None = option(None, "write .json for the COCO server, or .jsonl", "FILE")
    calibrate: bool = option(False, "fit the model's confidence to unseen inputs, and save it in its folder")
    tag_file: str | None = option(None, "a parser's supertags, for MLAIC's tag accuracy", "FILE")


@takes(ReadOptions, EvaluateOptions)
def evaluate(data: Any, **keywords: Any) -> Result | None:
    """Captions a split of `data` with a `model`, and returns the scores, ×100.

    Inputs that the model has learnt from are left out, and counted. New data with no splits is test data.

    Returns None if there are no captions to score against, and under a launcher in all processes but the first.

    Example:
        captioner.evaluate("my-photos", model="my-captioner", intervals=True)["cider_d"]
    """
    read_options, chosen = take_all(keywords, ReadOptions, EvaluateOptions)
    args = EvaluateOptions(**chosen)
    if args.calibrate and (
        len(args.model) != 1
        or not Path(args.model[0]).is_dir()
        or split_named(args.split or "val") != "validation"
        or not args.needs_references
        or args.whole_split
    ):
        raise ValueError(
            "--calibrate takes the folder of one --model, and references of inputs that it has not learnt from: "
            "the validation split, or data with no splits."
        )
    if args.calibrate and (args.request() is not None or args.image_processor):
        raise ValueError("--calibrate fits the model as it is saved. Leave out --prompt and --image-processor.")
    if args.write_predictions:
        check_output_file(args.write_predictions, args.overwrite)
        check_predictions_path(args.write_predictions)
    with quiet_transformers():
        return _evaluate(load_pipeline(args).model, data, read_options, args)


def _evaluate(model: Any, source: Any, read_options: dict[str, Any], args: EvaluateOptions) -> Result | None:
    from accelerate import PartialState

    from captioner.runs.scored_inputs import validation_scoring
    from model_cards.record import record_of
    from trainers.validation import FROM_TRAINING

    if args.calibrate and PartialState().num_processes > 1:
        raise ValueError("--calibrate takes a moment in one process. Run it without a launcher.")
    decoding, training_run = model.set_decoding(args.decoding()), record_of(model).get("run", {})
    chosen, facts = _inputs_and_facts(model, source, read_options, args)
    rows, train, scorable = chosen.rows, chosen.train, any(chosen.rows["captions"][:])
    if not scorable and args.needs_references and (args.calibrate or not args.write_predictions):
        remedy = "A model's captions are no references: correct them, or add --write-predictions FILE."
        if "model_captions" not in rows.column_names:
            remedy = "Add --write-predictions FILE."
        raise ValueError(f"The {chosen.split} split has no captions to score against. {remedy}")
    tasks: dict[str, float] = {}
    if chosen.out_of_fold:
        if args.decoding():
            raise ValueError(
                f"{flag(min(args.decoding()))} would have no effect: the model has learnt from this data, so its "
                "stored out-of-fold captions are scored. Leave it out, or give new pictures."
            )
        captions = chosen.out_of_fold.captions
    else:
        captions, tasks = _captions_and_task_scores(model, rows, training_run, args)
    if not PartialState().is_main_process:
        return None
    ids = rows["id"][:]
    if args.write_predictions:
        write_predictions(args.write_predictions, ids, captions, args.overwrite)
        logger.info("Wrote %d predictions to %s.", len(ids), args.write_predictions)
    if args.needs_references and not scorable:
        return None
    extra = {"split": chosen.split, **chosen.counts, "skipped": chosen.skipped, "decoding": decoding, **tasks}
    if chosen.split == "validation" and train and training_run and not args.frequencies:
        args.scoring_tokenizer, args.frequencies = validation_scoring(rows, train, training_run, args.scoring_tokenizer)
        if args.frequencies:
            extra["document_frequencies"] = FROM_TRAINING
    if args.calibrate:
        extra["confidence_kind"] = _calibrate(model, Path(args.model[0]), chosen, facts, args.scoring_tokenizer)
    # An out-of-fold caption that equals its own reference was not copied from it.
    learnt = train["captions"][:] if train and not chosen.out_of_fold else []
    training = [caption for texts in learnt for caption in texts]
    return scored(args, ids, rows["file"][:], captions, rows["captions"][:], facts, training, extra)


def _inputs_and_facts(
    model: Any, source: Any, read_options: dict[str, Any], args: EvaluateOptions
) -> tuple[Any, Facts]:
    from captioner.runs.data import source_name, with_context_of
    from captioner.runs.scored_inputs import Request, ScoredModel, choose_inputs
    from dataset_scripts.loading import to_datasets
    from dataset_scripts.readers.annotations import read_for_model
    from model_cards.record import record_of
    from trainers.preparing import seen_by
    from trainers.rows import require_fitting

    # `load_captions` would take a lone split for training data.
    own_split = split_named(str(source.split)) if hasattr(source, "column_names") and hasattr(source, "split") else None
    given = {own_split: source} if own_split else source
    has_objects = "objects" in model.task_names()
    read_options = with_context_of(model.processor.context_columns, read_options)
    data = to_datasets(read_for_model(given, read_options, has_objects, may_be_bare=not args.needs_references))
    require_fitting(model, data)
    request = Request(
        # A test split is for the final score, so nothing is fitted to it.
        split="validation" if args.calibrate and data.keys() != {"train"} else args.split,
        max_inputs=args.max_inputs,
        skip_unusable=args.skip_unusable,
        whole_split=args.whole_split,
        needs_references=args.needs_references,
        writes_predictions=bool(args.write_predictions),
    )
    scored_model = ScoredModel(" and ".join(args.model), seen_by(model), record_of(model))
    chosen = choose_inputs(data, source_name(source), scored_model, request)
    return chosen, facts_of(chosen.rows, *data.values())


def _captions_and_task_scores(
    model: Any, rows: Any, training_run: dict[str, Any], args: EvaluateOptions
) -> tuple[list[str], dict[str, float]]:
    from dataset_scripts.supertags import add_supertags
    from modeling_captioning.pipeline_captioning import CAPTIONING_ADVICE, BatchLimit
    from trainers.rows import Rows, workers_for
    from trainers.validation import validate, validation_loader

    # A parser spells its tags differently from the bundled tagger, so a model is measured against its own source.
    has_tags = args.tag_file or not training_run.get("settings", {}).get("tag_file")
    if has_tags and any(rows["captions"][:]) and "tags" in model.task_names():
        rows, _ = add_supertags(rows, args.tag_file)
    encoded = Rows(rows, model)
    workers = workers_for(encoded, model.device)
    loader = validation_loader(encoded, args.batch_size, bool(model.task_names()), num_workers=workers)
    found = validate(loader, BatchLimit("Captioning", CAPTIONING_ADVICE))
    return found.captions, {name: round(value, 2) for name, value in found.metrics.items() if name != "loss"}


def _calibrate(model: Any, folder: Path, chosen: Any, facts: Facts, tokenizer: str) -> str:
    """Returns what the confidence now is."""
    from caption_common.atomic import write_file
    from caption_metrics.scoring import choose_tokenizer
    from captioner.runs.data import SUBSET_SEED
    from dataset_scripts.selection import keep_inputs
    from modeling_captioning.model_folder import CALIBRATION_NAME
    from trainers.calibration import Trial, fit_calibration, spread_of, try_out
    from trainers.rows import Rows

    model.confidence_kind()  # Refuses a model that has none.
    references, spread = chosen.rows["captions"][:], model.calibration()
    # Among new pictures, the few that were trained on do not stand for all training inputs.
    if chosen.train and (spread is None or chosen.split != "test"):
        spread = spread_of(Rows(keep_inputs(chosen.train, model.calibration_inputs[0], SUBSET_SEED), model))
    if spread is None:
        raise ValueError("This model has no calibration yet, so --calibrate also needs its training data as --data.")
    if chosen.out_of_fold:
        trial = Trial(chosen.out_of_fold.signals, chosen.out_of_fold.captions, range(len(references)))
    else:
        trial = try_out(spread, Rows(chosen.rows, model))
    tokenizer = choose_tokenizer(tokenizer, [text for texts in references for text in texts])
    training = chosen.train["captions"][:] if chosen.train else []
    calibration = fit_calibration(spread, trial, references, facts, tokenizer, training)
    write_file(folder / CALIBRATION_NAME, calibration.to_bytes())
    logger.info("Wrote %s. The confidence is now a %s.", folder / CALIBRATION_NAME, calibration.kind)
    return calibration.kind
