"""`captioner.caption`"""

import logging
import os
import re
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from caption_common.messages import printable
from caption_common.options import flag, option, take_all
from captioner.calls import PartlyFailedError, takes
from captioner.predictions.pipelines import (
    CONFIDENCE_HELP,
    ModelOptions,
    confidence_options,
    load_pipeline,
    model_digest,
    several_captions,
)
from captioner.predictions.user_files import UserFile
from dataset_scripts.tables.text_files import json_line

if TYPE_CHECKING:  # These import torch, which neither --help nor a wrong flag should wait for.
    from captioner.predictions.bulk import Fail
    from captioner.predictions.outputs import Output, Written

logger = logging.getLogger(__name__)

_FIGURES = ("score", "confidence")
_TABLE_ONLY = ("media", "file_column", "caption_column", "context_column", "encoding", "sheet")
_NOT_FOR_TABLES = (
    *("features", "frames", "no_subfolders", "num_captions", "confidence"),
    *("sidecar", "xmp", "explain", "context"),
)
_writing = partial(option, group="where captions go (default: stdout)")
_table = partial(option, None, group="filling in a table")


def _facts(given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return dict(given)
    name, equals, value = str(given).partition("=")
    if not equals:
        raise ValueError("NAME=VALUE")
    return {name: value}


@dataclass(kw_only=True)
class CaptionOptions(ModelOptions):
    features: tuple[str, ...] = option(
        (), "stored features to caption, all or those whose ids are given; repeatable", "PATH", action="append"
    )
    frames: bool = option(False, "read each folder as the frames of one clip")
    no_subfolders: bool = option(False, "take only the files directly in a folder")
    context: tuple[Any, ...] = option(
        (),
        "a fact about all the files, for a model that needs it; repeatable",
        "NAME=VALUE",
        action="append",
        read=_facts,
    )
    num_captions: int | None = option(None, "give the N best captions, with their scores", "N", least=1)
    confidence: bool = option(False, CONFIDENCE_HELP)
    prefix: str = option("", "text to open each caption with, such as a trigger word", "TEXT")
    suffix: str = option("", "text to end each caption with", "TEXT")

    json: bool = _writing(False, "print a JSON object for each file")
    output: Path | None = _writing(None, "write a .jsonl, .json or .csv file; with --data, the filled table", "FILE")
    sidecar: bool = _writing(False, "write a .txt beside each file")
    caption_extension: str | None = _writing(None, "for --sidecar, in place of .txt; other kinds are left alone", "EXT")
    xmp: bool = _writing(False, "describe each picture that has no description, in an XMP sidecar")
    adobe_names: bool = _writing(False, "for --xmp, name a new sidecar photo.xmp, and not photo.jpg.xmp")
    explain: Path | None = _writing(None, "draw each input's likely words, or where MLAIC looked", "DIR")
    resume: bool = _writing(False, "keep what is written, and caption the rest with the same model")
    overwrite: bool = _writing(False, "replace what is written")

    data: Path | None = _table("a CSV or XLSX table, which --output gets with its empty captions filled in", "FILE")
    media: Path | None = _table("where its pictures are (default: beside it)", "FOLDER")
    file_column: str | None = _table("its column of file names or links (default: detected)", "NAME")
    caption_column: str | None = _table("the column to fill in (default: detected)", "NAME")
    context_column: tuple[str, ...] | None = _table(
        "a column of facts (default: those that the model was trained with); repeatable", "NAME", action="append"
    )
    encoding: str | None = _table("such as cp1251 (default: detected)", "NAME")
    sheet: str | None = _table("the sheet of a workbook", "NAME")

    is_shared: bool = False  # Between the processes of a launcher.

    def __post_init__(self) -> None:
        if self.num_captions and self.num_beams and self.num_captions > self.num_beams:
            raise ValueError(f"--num-captions is {self.num_captions}, over --num-beams; raise that or leave it out")
        if self.resume and not (self.output or self.sidecar or self.xmp or self.explain):
            raise ValueError("--resume has nothing to continue; add --output or --sidecar")
        if self.resume and self.overwrite:
            raise ValueError("--resume keeps what --overwrite replaces; give one of them")
        needs = {"caption_extension": "sidecar", "adobe_names": "xmp", **dict.fromkeys(_TABLE_ONLY, "data")}
        for name, needed in needs.items():
            if getattr(self, name) not in (None, False) and not getattr(self, needed):
                raise ValueError(f"{flag(name)} is for {flag(needed)}; add that, or leave it out")
        if self.data and not self.output:
            raise ValueError("--data fills in a table; name the new one with --output")
        if self.data and (unused := [name for name in _NOT_FOR_TABLES if getattr(self, name)]):
            raise ValueError(f"{flag(unused[0])} does not go with --data, which fills in one column; leave it out")

    def facts(self) -> dict[str, Any]:
        return {name: value for given in self.context for name, value in given.items()}

    def table_options(self) -> dict[str, Any]:
        return {name: value for name in _TABLE_ONLY if (value := getattr(self, name)) is not None}


class Captions(list[dict[str, Any]]):
    """A list that prints as the command does."""

    as_json, model = False, ""

    def as_printed(self, record: dict[str, Any]) -> dict[str, Any]:
        """JSON may be sent to a file, and so carries the mark."""
        from captioner.predictions.outputs import Written

        return Written(record, self.model).marked() if self.as_json else record

    def __repr__(self) -> str:
        return "\n".join(lines_of(self.as_printed(record), self.as_json) for record in self)


def lines_of(record: dict[str, Any], as_json: bool) -> str:
    if as_json:
        return json_line(record, ascii_only=(sys.stdout.encoding or "").lower() != "utf-8")
    rows = [
        [record["file"], entry["caption"], *(f"{entry[name]:.4f}" for name in _FIGURES if name in entry)]
        for entry in record.get("candidates", [record])
    ]
    return "\n".join("\t".join(map(printable, row)) for row in rows)


@takes(CaptionOptions)
def caption(
    paths: Any = None, *, on_caption: Callable[[dict], None] | None = None, shared: bool = False, **keywords: Any
) -> Captions:
    """Returns a `file` and a `caption` for each input, and gives each to `on_caption` as soon as it is known.

    `paths` is a file, folder, URL or PIL image, a list of them, or a `Dataset`; with `features`, it is their ids.
    With `shared`, a launcher's processes must all make this call. They split the work, and the first gets the captions.
    With `data`, the inputs are the rows of that table which have no caption.
    A file that cannot be read does not stop the others: a `ValueError` follows at the end, whose `result` holds
    their captions.

    Example:
        captioner.caption("photos/", model="my-captioner", output="captions.csv", resume=True)
    """
    args, captions, failures = CaptionOptions(**take_all(keywords, CaptionOptions)[0]), Captions(), []
    captions.as_json = args.json
    args.is_shared = shared and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if args.is_shared and args.explain:
        raise ValueError("--explain draws in one process. Run it without a launcher.")
    if args.data and paths is not None:
        raise ValueError("--data names its own pictures. Leave out the paths, or give their folder as --media.")
    if paths is None and not (args.data or args.features):
        raise ValueError("There is nothing to caption. Name pictures, clips or folders, or give --data or --features.")

    def fail(message: str) -> None:
        failures.append(message)
        with tqdm.external_write_mode(sys.stderr):
            logger.warning("%s", printable(message))

    with ExitStack() as held:
        output = _open_output(args.output, args, held) if args.output else None
        if args.data and output:
            work = _fill_table(args.data, output, args, fail)
        else:
            work = _caption_files(paths, output, args, fail)
        for written in held.enter_context(closing(work)):  # It ends while the output is still locked.
            captions.model = written.model
            captions.append(written.record)
            if on_caption:
                on_caption(captions.as_printed(written.record))
    if failures:
        raise PartlyFailedError(
            f"{len(failures)} of the inputs failed, as listed above; mend them and run again", captions
        )
    return captions


def _open_output(path: Path, args: CaptionOptions, held: ExitStack) -> UserFile:
    output = UserFile(path, "Run the command again with --resume to go on.")
    if _is_writer(args):
        held.enter_context(output)
    else:
        output.read()
    if path.exists() and not path.is_file():
        raise ValueError(f"{path}: it is not a file; choose another --output")
    if path.exists() and not (args.resume or args.overwrite):
        raise ValueError(f"{path}: it exists; add --resume to continue it, or --overwrite to replace it")
    return output


def _is_writer(args: CaptionOptions) -> bool:
    return not args.is_shared or os.environ.get("RANK", "0") == "0"


def _caption_files(
    paths: Any, output: UserFile | None, args: CaptionOptions, fail: "Fail"
) -> Generator["Written", None, None]:
    from captioner.predictions.bulk import find_inputs, paths_in, stored_inputs, with_facts

    given = [] if paths is None else paths_in(paths)
    if inputs := stored_inputs(given, args.features):
        for name in ("frames", "no_subfolders", "sidecar", "xmp", "explain"):
            if getattr(args, name):
                raise ValueError(f"{flag(name)} is for pictures and clips, not for stored features. Leave it out.")
    else:
        files = find_inputs(given, fail, args.frames, recursive=not args.no_subfolders, leave_out=args.explain)
        inputs = {file: file for file in files}
    outputs = _outputs(list(inputs), output, args)
    pending = {name: inputs[name] for name in inputs if not (outputs and all(one.has(name) for one in outputs))}
    authors = {models: path for one in outputs for models, path in one.authors().items()}
    options, model = args.decoding(), ""
    if pending or authors:
        pipe = load_pipeline(args)
        pending = with_facts(pending, pipe.processor.context_columns or (), args.facts(), paths)
        if args.json or args.output or args.sidecar or args.xmp:
            model = model_digest(args, pipe.processor.prompt, args.prefix, args.suffix)
    for models, path in authors.items():
        if model not in models:
            raise ValueError(
                f"{path}: it cannot be resumed, as another model or prompt wrote it. Give the same --model and "
                "--prompt as then, or --overwrite in place of --resume, which also replaces people's corrections."
            )
    done = len(inputs) - len(pending)
    if done and args.resume:
        logger.info("Resuming: %d of %d files are done.", done, len(inputs))
    elif done:
        logger.info("%d of %d files have a description, and keep it. --overwrite replaces it.", done, len(inputs))
    for written in _written(pipe, model, pending, options, args, fail) if pending else ():
        yield written
        file = written.record["file"]
        try:
            for one in outputs:
                if not one.has(file):
                    one.write(written)
        except ValueError as error:
            fail(f"{file}: {error}")


def _outputs(inputs: list[str], output: UserFile | None, args: CaptionOptions) -> list["Output"]:
    from captioner.predictions.outputs import Explanations, TextFiles, XmpSidecars, explanation_path, sidecar_path
    from captioner.predictions.tables import open_table

    outputs = []
    if output:
        outputs.append(open_table(output, args.num_captions, args.confidence, args.resume))
    if args.sidecar:
        path_of = partial(sidecar_path, extension=args.caption_extension)
        outputs.append(TextFiles(path_of, inputs, args.resume, args.overwrite))
    if args.xmp:
        outputs.append(XmpSidecars(inputs, args.overwrite, args.adobe_names))
    if args.explain:
        outputs.append(Explanations(partial(explanation_path, args.explain), inputs, args.resume, args.overwrite))
    return outputs


def _fill_table(source: Path, output: UserFile, args: CaptionOptions, fail: "Fail") -> Generator["Written", None, None]:
    from captioner.predictions.filling import TableToFill, require_fillable
    from dataset_scripts.readers.items import ReadOptions
    from dataset_scripts.tables.names import plain
    from model_cards.record import checked_columns, record_of

    require_fillable(source, output.path)
    options, pipe = args.decoding(), load_pipeline(args)
    needed = tuple(pipe.processor.context_columns or ())
    if args.context_column and set(map(plain, args.context_column)) != set(map(plain, needed)):
        raise ValueError(f"This model was trained with the facts {list(needed)}. Leave out --context-column.")
    model = model_digest(args, pipe.processor.prompt, args.prefix, args.suffix)
    read_options = replace(ReadOptions(**args.table_options()), context_column=needed)
    table = TableToFill(source, output, read_options, args.resume, model)
    has_begun = False
    try:
        for written in _written(pipe, model, table.inputs, options, args, fail):
            name = written.record["file"]
            table.write(name, written.record["caption"])
            has_begun = True
            written.record["file"] = table.inputs[name]["file"]
            yield written
    finally:  # Also after Ctrl-C.
        if has_begun or (not table.inputs and _is_writer(args)):
            table.save()
    table.report_contradictions(checked_columns(record_of(pipe.model)))


def _written(
    pipe: Any, model: str, inputs: dict[str, Any], options: dict[str, Any], args: CaptionOptions, fail: "Fail"
) -> Iterator["Written"]:
    from captioner.predictions.bulk import captioned, captioned_by_all
    from captioner.predictions.outputs import Written

    if args.explain:
        if pipe.processor.feature_size:
            raise ValueError("--explain draws on a picture, and this model reads stored features. Leave it out.")
        if not {"return_attention", "return_likely_words"} & set(pipe.model.details):
            raise ValueError(
                "--explain draws likely words or attention, and this model has neither. Use one from "
                "`captioner train`, with its defaults or with --model mlaic."
            )
        options |= dict.fromkeys(pipe.model.details, True)
    if args.num_captions:
        options |= several_captions(pipe, options, args.num_captions) | {"return_scores": True}
    if args.confidence:
        options |= confidence_options(pipe)
    write = captioned_by_all if args.is_shared else captioned
    for name, frames, results in write(pipe, inputs, args.batch_size, fail, options):
        if args.num_captions:
            results.sort(key=lambda result: -result["score"])  # Samples come in no order.
        candidates = [_candidate(result, args) for result in results]
        record = {"file": name, **candidates[0]}
        if args.num_captions:
            record["candidates"] = candidates
        yield Written(record, model, frames, results[0])


def _candidate(result: dict[str, Any], args: CaptionOptions) -> dict[str, Any]:
    candidate: dict[str, Any] = {"caption": with_affixes(result["generated_text"], args.prefix, args.suffix)}
    if args.num_captions:
        candidate["score"] = round(result["score"], 4)
    if args.confidence:
        candidate |= {"confidence": round(result["confidence"], 4), "confidence_kind": result["confidence_kind"]}
    return candidate


def with_affixes(caption: str, prefix: str, suffix: str) -> str:
    """Words are kept apart by a space. A caption that has learnt an affix does not get it twice."""
    opening, ending = prefix.strip(" ,"), suffix.strip(" ,")
    if not (opening and re.match(re.escape(opening) + r"(?!\w)", caption)):
        caption = re.sub(r"(?<=[\w,.:;!?)\]>}])\Z", " ", prefix) + caption
    if not (ending and re.search(r"(?<!\w)" + re.escape(ending) + r"\Z", caption)):
        caption += re.sub(r"\A(?=[\w(\[<{#@])", " ", suffix)
    return caption
