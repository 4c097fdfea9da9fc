"""`captioner caption`: captions files and folders in batches, going on past any that cannot be read."""

from __future__ import annotations

import argparse
import logging
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from caption_cli.model_arguments import add_model_arguments, generation_options, load_pipeline
from caption_cli.table_text import json_line

if TYPE_CHECKING:
    from caption_cli.caption_tables import Record

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a picture, a clip, a folder of them, or a URL")
    parser.add_argument("--frames", action="store_true", help="read each folder as the frames of one clip")
    parser.add_argument("--no-subfolders", action="store_true", help="take only the files directly in a folder")
    parser.add_argument("--num-captions", type=int, metavar="N", help="give the N best captions, with their scores")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each file")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write a .jsonl or .csv file")
    parser.add_argument("--sidecar", action="store_true", help="write a .txt beside each file")
    parser.add_argument("--explain", type=Path, metavar="DIR", help="draw where the model looked for each word")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="keep what is written, and caption the rest")
    existing.add_argument("--overwrite", action="store_true", help="replace what is written")
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from caption_cli.caption_inputs import find_inputs

    if args.num_captions is not None and args.num_captions < 1:
        raise ValueError(f"--num-captions is {args.num_captions}; give 1 or more")
    if args.num_captions and args.num_beams and args.num_captions > args.num_beams:
        raise ValueError(f"--num-captions is {args.num_captions}, over --num-beams; raise --num-beams or leave it out")
    if args.resume and not (args.output or args.sidecar or args.explain):
        raise ValueError("--resume has nothing to continue; add --output or --sidecar")
    failures = _Failures()
    inputs = find_inputs(
        args.paths, failures.report, frames=args.frames, recursive=not args.no_subfolders, leave_out=args.explain
    )
    outputs = _Outputs(args, inputs)
    pending = [file for file in inputs if not outputs.has(file)]
    if len(pending) < len(inputs):
        logger.info("Resuming: %d of %d files are done.", len(inputs) - len(pending), len(inputs))
    if pending:
        _caption(args, pending, outputs, failures.report)
    if failures.count:
        raise ValueError(f"{failures.count} of the inputs failed, as listed above; mend them and run again")
    return 0


def _caption(args: argparse.Namespace, files: list[str], outputs: _Outputs, report: Callable[[str], None]) -> None:
    options, pipe = generation_options(args), load_pipeline(args)
    if args.explain:
        from caption_cli.explain import check_explainable, draw_explanation

        check_explainable(pipe)
    best: dict[str, Any] = {}
    if args.num_captions:
        best = {"num_return_sequences": args.num_captions, "return_scores": True}
        if not (options.get("num_beams") or options.get("do_sample")):
            options = {**options, "num_beams": max(args.num_captions, pipe.model.generation_config.num_beams or 1)}
    interval = 0.1 if sys.stderr.isatty() else 30
    with tqdm(total=len(files), unit="file", mininterval=interval, disable=len(files) == 1) as progress:
        readable = _read(pipe, files, report, progress)
        while batch := dict(islice(readable, args.batch_size)):
            results = pipe(list(batch.values()), batch_size=args.batch_size, **options, **best)
            for (file, frames), candidates in zip(batch.items(), results, strict=True):
                try:
                    outputs.write(_record(file, candidates, scored=bool(best)))
                    if outputs.explanations and not outputs.explanations.has(file):
                        outputs.explanations.write(file, partial(draw_explanation, pipe, frames, **options))
                except ValueError as error:
                    report(f"{file}: {error}")
                progress.update()


def _read(pipe: Any, files: list[str], report: Callable[[str], None], progress: tqdm) -> Iterator[tuple[str, Any]]:
    from modeling_captioning.media import MediaError

    for file in files:
        try:
            yield file, pipe.preprocess(file)
        except MediaError as error:
            report(f"{file}: {error.reason}")
            progress.update()


def _record(file: str, candidates: list[dict[str, Any]], scored: bool) -> Record:
    if not scored:
        return {"file": file, "caption": candidates[0]["generated_text"]}
    ranked = [{"caption": entry["generated_text"], "score": round(float(entry["score"]), 4)} for entry in candidates]
    ranked.sort(key=lambda entry: -entry["score"])  # Samples come in no order.
    return {"file": file, **ranked[0], "candidates": ranked}


class _Outputs:
    """Everywhere that a caption goes. Making this refuses, before any work, to overwrite unasked."""

    def __init__(self, args: argparse.Namespace, inputs: list[str]) -> None:
        from caption_cli.caption_files import FilePerInput, explanation_path, sidecar_path
        from caption_cli.caption_tables import open_table

        policy = {"resume": args.resume, "overwrite": args.overwrite}
        self.table = args.output and open_table(args.output, args.num_captions, **policy)
        self.sidecars = FilePerInput(sidecar_path, inputs, **policy) if args.sidecar else None
        self.explanations = args.explain and FilePerInput(partial(explanation_path, args.explain), inputs, **policy)
        self._json = args.json

    def has(self, file: str) -> bool:
        kept = [output for output in (self.table, self.sidecars, self.explanations) if output]
        return bool(kept) and all(output.has(file) for output in kept)

    def write(self, record: Record) -> None:
        file, candidates = record["file"], record.get("candidates", [record])
        if self._json:
            _print(json_line(record, ascii_only=(sys.stdout.encoding or "").lower() != "utf-8"))
        elif not (self.table or self.sidecars):
            for candidate in candidates:
                score = [f"{candidate['score']:.4f}"] if "score" in candidate else []
                _print("\t".join([_printable(file), _printable(candidate["caption"]), *score]))
        if self.table and not self.table.has(file):
            self.table.write(record)
        if self.sidecars and not self.sidecars.has(file):
            text = "".join(" ".join(candidate["caption"].splitlines()) + "\n" for candidate in candidates)
            self.sidecars.write(file, lambda path: path.write_text(text, encoding="utf-8"))


class _Failures:
    count = 0

    def report(self, message: str) -> None:
        self.count += 1
        with tqdm.external_write_mode(sys.stderr):
            logger.warning("%s", _printable(message))


def _printable(text: str) -> str:
    """Control characters in a name or a caption would break the columns, or drive the terminal."""
    return re.sub("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def _print(line: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    line = line.encode(encoding, "backslashreplace").decode(encoding)
    if sys.stdout.isatty():
        tqdm.write(line)
    else:
        print(line, flush=True)
