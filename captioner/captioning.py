"""`captioner.caption`"""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from caption_common.messages import printable, quiet_transformers
from caption_common.options import flag, take_all
from captioner.calls import PartlyFailedError, takes
from captioner.predictions.affixes import with_affixes
from captioner.predictions.bulk import captioned, captioned_by_all
from captioner.predictions.marking import marked, model_digest
from captioner.predictions.options import CaptionOptions
from captioner.predictions.pipelines import confidence_options, load_pipeline, several_captions
from captioner.predictions.user_files import UserFile
from dataset_scripts.tables.json_files import json_line

logger = logging.getLogger(__name__)

Record = dict[str, Any]
Found = Callable[[Record, str], None]  # Takes a record, and the digest of the model that wrote it.
Fail = Callable[[str], None]
FIGURES = ("score", "confidence")


class Captions(list[Record]):
    """A list that prints as the command does."""

    as_json, model = False, ""

    def as_printed(self, record: Record) -> Record:
        """JSON may be sent to a file, and so carries the mark."""
        return marked(record, self.model) if self.as_json else record

    def __repr__(self) -> str:
        return "\n".join(lines_of(self.as_printed(record), self.as_json) for record in self)


def lines_of(record: Record, as_json: bool) -> str:
    if as_json:
        return json_line(record, ascii_only=(sys.stdout.encoding or "").lower() != "utf-8")
    rows = [
        [record["file"], entry["caption"], *(f"{entry[name]:.4f}" for name in FIGURES if name in entry)]
        for entry in record.get("candidates", [record])
    ]
    return "\n".join("\t".join(map(printable, row)) for row in rows)


@takes(CaptionOptions)
def caption(
    paths: Any = None, *, on_caption: Callable[[Record], None] | None = None, shared: bool = False, **keywords: Any
) -> Captions:
    """Returns a `file` and a `caption` for each input, and gives each to `on_caption` as soon as it is known.

    `paths` is a file, folder, URL or PIL image, a list of them, or a `Dataset`; with `features`, it is their ids.
    With `shared`, a launcher's processes must all make this call. They split the work, and the first gets the captions.
    With `data`, the inputs are the rows of that table which have no caption.
    A file that cannot be read does not stop the others: a `ValueError` follows at the end, whose `result` holds
    their captions.
    """
    args, captions, failures = CaptionOptions(**take_all(keywords, CaptionOptions)[0]), Captions(), []
    captions.as_json = args.json
    args.is_shared = shared and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if args.is_shared and args.explain:
        raise ValueError("--explain draws in one process. Run it without a launcher.")

    def fail(message: str) -> None:
        failures.append(message)
        with tqdm.external_write_mode(sys.stderr):
            logger.warning("%s", printable(message))

    def found(record: Record, model: str) -> None:
        captions.model = model
        captions.append(record)
        if on_caption:
            on_caption(captions.as_printed(record))

    if args.data and paths is not None:
        raise ValueError("--data names its own pictures. Leave out the paths, or give their folder as --media.")
    output = UserFile(args.output, "Run the command again with --resume to go on.") if args.output else None
    with ExitStack() as held:
        if output and _is_writer(args):
            held.enter_context(output)
        elif output:
            output.read()
        if args.data and output:
            _fill_table(args.data, output, args, found, fail)
        else:
            _caption_files(paths, output, args, found, fail)
    if failures:
        raise PartlyFailedError(
            f"{len(failures)} of the inputs failed, as listed above; mend them and run again", captions
        )
    return captions


def _is_writer(args: CaptionOptions) -> bool:
    return not args.is_shared or os.environ.get("RANK", "0") == "0"


def _caption_files(paths: Any, output: UserFile | None, args: CaptionOptions, found: Found, fail: Fail) -> None:
    from captioner.predictions.inputs import find_inputs, paths_in, stored_inputs, with_facts
    from captioner.predictions.outputs import Outputs

    given = [] if paths is None else paths_in(paths)
    if paths is None and not args.features:
        raise ValueError("There is nothing to caption. Name pictures, clips or folders, or give --data or --features.")
    if inputs := stored_inputs(given, args.features):
        for name in ("frames", "no_subfolders", "sidecar", "xmp", "explain"):
            if getattr(args, name):
                raise ValueError(f"{flag(name)} is for pictures and clips, not for stored features. Leave it out.")
    else:
        files = find_inputs(given, fail, args.frames, recursive=not args.no_subfolders, leave_out=args.explain)
        inputs = {file: file for file in files}
    outputs, model = Outputs(args, list(inputs), output), ""
    pending = {name: source for name, source in inputs.items() if not outputs.has(name)}
    options = args.decoding()
    if pending or outputs.has_marks():
        pipe = _loaded(args)
        pending = with_facts(pending, pipe.predictor.context_columns, args.facts(), paths)
        if args.json or args.output or args.sidecar or args.xmp:
            outputs.require_same_model(model := _digest(pipe, args))
    if (done := len(inputs) - len(pending)) and args.resume:
        logger.info("Resuming: %d of %d files are done.", done, len(inputs))
    elif done:
        logger.info("%d of %d files have a description, and keep it. --overwrite replaces it.", done, len(inputs))
    for record, draw in _captioned(pipe, options, args, pending, fail) if pending else []:
        found(record, model)
        try:
            outputs.write(record, model, draw)
        except ValueError as error:
            fail(f"{record['file']}: {error}")


def _fill_table(source: Path, output: UserFile, args: CaptionOptions, found: Found, fail: Fail) -> None:
    from captioner.predictions.filling import TableToFill, require_fillable
    from dataset_scripts.readers.items import ReadOptions
    from dataset_scripts.tables.names import plain
    from model_cards.record import checked_columns, record_of

    require_fillable(source, output.path, may_exist=args.resume or args.overwrite)
    options, pipe = args.decoding(), _loaded(args)
    needed, model = tuple(pipe.predictor.context_columns), _digest(pipe, args)
    if args.context_column and set(map(plain, args.context_column)) != set(map(plain, needed)):
        raise ValueError(f"This model was trained with the facts {list(needed)}. Leave out --context-column.")
    table = TableToFill(
        source, output, replace(ReadOptions(**args.table_options()), context_column=needed), args.resume
    )
    table.require_same_model(model)
    has_begun = False
    try:
        for record, _ in _captioned(pipe, options, args, table.inputs, fail):
            table.write(name := record["file"], record["caption"], model)
            has_begun = True
            found(record | {"file": table.inputs[name]["file"]}, model)
    finally:  # Also after Ctrl-C.
        if has_begun or (not table.inputs and _is_writer(args)):
            table.save()
    table.report_contradictions(checked_columns(record_of(pipe.predictor.files)))


def _loaded(args: CaptionOptions) -> Any:
    with quiet_transformers():
        return load_pipeline(args)


def _digest(pipe: Any, args: CaptionOptions) -> str:
    return model_digest(args.sources(), args.revision, pipe.predictor.prompt, args.prefix, args.suffix)


def _captioned(
    pipe: Any, options: dict[str, Any], args: CaptionOptions, files: dict[str, Any], fail: Fail
) -> Iterator[tuple[Record, Any]]:
    """Each file's record, and a function that draws its explanation."""
    from captioner.predictions.explanations import draw_explanation

    if args.explain and pipe.predictor.reads_features:
        raise ValueError("--explain draws on a picture, and this model reads stored features. Leave it out.")
    if args.explain and not {"return_attention", "return_likely_words"} & set(pipe.predictor.details):
        raise ValueError(
            "--explain draws likely words or attention, and this model has neither. Use one from `captioner train`, "
            "with its defaults or with --model mlaic."
        )
    if args.num_captions:
        options |= several_captions(pipe, options, args.num_captions) | {"return_scores": True}
    extras = confidence_options(pipe) if args.confidence else {}
    write = captioned_by_all if args.is_shared else captioned
    for file, frames, candidates in write(pipe, files, args.batch_size, fail, options | extras):
        yield (
            _record(file, candidates, args),
            partial(draw_explanation, pipe, frames, **options),
        )


def _record(file: str, candidates: list[dict[str, Any]], args: CaptionOptions) -> Record:
    scored = bool(args.num_captions)
    figures = FIGURES if scored else ("confidence",)
    ranked = [
        {
            "caption": with_affixes(entry["generated_text"], args.prefix, args.suffix),
            **{name: round(float(entry[name]), 4) for name in figures if name in entry},
            **({"confidence_kind": entry["confidence_kind"]} if "confidence" in entry else {}),
        }
        for entry in candidates
    ]
    if not scored:
        return {"file": file, **ranked[0]}
    ranked.sort(key=lambda entry: -entry["score"])  # Samples come in no order.
    return {"file": file, **ranked[0], "candidates": ranked}
