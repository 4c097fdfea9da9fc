"""`captioner supertag`: tag a data set's captions, write them for a parser, or score the bundled tagger."""

import argparse
import json
import logging
import sys
from pathlib import Path

from caption_cli.flags import add_data_flags, keywords
from caption_common.options import take
from captioner.predictions.files import check_output_file, write_lines
from dataset_scripts.readers.items import ReadOptions

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_flags(parser, required=False)
    add = parser.add_argument
    add("--output", type=Path, metavar="FILE", help="write the tag file here (default: standard output)")
    add("--tag-file", type=Path, metavar="FILE", help="take the tags from this output of EasySRL, EasyCCG or depccg")
    add("--write-sentences", type=Path, metavar="FILE", help="only write the captions as a parser's input")
    add("--overwrite", action="store_true", help="replace the file to write if it exists")
    add("--evaluate", type=Path, metavar="FILE", help="score the bundled tagger on gold sentences, as word||TAG")
    add("--json", action="store_true", help="print the score, or the counts, as one JSON object")


def run(args: argparse.Namespace) -> int:
    _check_flags(args)
    if not (args.write_sentences or args.tag_file):
        logger.info("Using the CPU, which is quick enough for the tagger.")
    if args.evaluate:
        result, summary = _evaluate(args.evaluate)
    elif args.write_sentences:
        result, summary = _write_sentences(args)
    else:
        result, summary = _tag(args)
    stdout_holds_tags = not (args.evaluate or args.write_sentences or args.output or args.json)
    print(json.dumps(result) if args.json else summary, file=sys.stderr if stdout_holds_tags else sys.stdout)
    return 0


def _check_flags(args: argparse.Namespace) -> None:
    if args.evaluate and (args.data or args.output or args.tag_file or args.write_sentences):
        raise ValueError("--evaluate scores the bundled tagger on a gold file. Give it alone, or with --json.")
    if not (args.evaluate or args.data):
        raise ValueError(
            "Give --data to tag a data set's captions, or --evaluate with a gold file to score the tagger."
        )
    if args.write_sentences and (args.output or args.tag_file):
        raise ValueError("--write-sentences tags nothing. Leave out --output and --tag-file, or run them separately.")
    if path := args.output or args.write_sentences:
        check_output_file(path, args.overwrite)
        path.parent.mkdir(parents=True, exist_ok=True)


def _evaluate(path: Path) -> tuple[dict, str]:
    from dataset_scripts.supertags.bundled_tagger import load_tagger
    from dataset_scripts.supertags.gold import score_tagger
    from dataset_scripts.supertags.parses import read_parses

    gold = read_parses(path).parses
    result = score_tagger(load_tagger().tag, gold)
    if not result["tokens"]:
        raise ValueError(f"{path} has no tagged words to score. Give a sentence a line, each token as word||TAG.")
    return result, f"Accuracy {result['accuracy']:.2f}% on {result['tokens']:,} tokens, punctuation left out"


def _write_sentences(args: argparse.Namespace) -> tuple[dict, str]:
    from dataset_scripts.supertags.export import sentence_lines

    lines = sentence_lines(row["caption"] for row in _captions(args))
    write_lines(args.write_sentences, lines, args.overwrite)
    return {"sentences": len(lines)}, f"Wrote {len(lines):,} distinct sentences"


def _tag(args: argparse.Namespace) -> tuple[dict, str]:
    from dataset_scripts.supertags.captions import tag_captions
    from dataset_scripts.supertags.export import tag_file_lines

    rows = _captions(args)
    tags, record = tag_captions([row["caption"] for row in rows], args.tag_file)
    if args.output:
        write_lines(args.output, tag_file_lines(rows, tags, record), args.overwrite)
    elif not args.json:
        sys.stdout.writelines(f"{line}\n" for line in tag_file_lines(rows, tags, record))
    return record, (
        f"Tagged {record['captions_tagged']:,} captions with the {record['source']}; "
        f"masked: {record['captions_masked']:,} captions, {record['words_masked']:,} words in all"
    )


def _captions(args: argparse.Namespace) -> list[dict[str, str]]:
    from dataset_scripts.readers.annotations import read_annotations

    splits = read_annotations(args.data, **take(keywords(args), ReadOptions)).splits
    rows = [
        {"split": split, "id": item.id, "caption": caption}
        for split, items in splits.items()
        for item in items
        for caption in item.captions
    ]
    if not rows:
        raise ValueError(f"{args.data} has no captions to tag. Name a data set with captions, or its --caption-column.")
    return rows
