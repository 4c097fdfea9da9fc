"""The commands that prepare data or a backbone, and that have no call in Python."""

import json
import logging
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from caption_cli.commands import Run, add_data_flags, add_flags, keywords
from caption_common.atomic import model_files
from caption_common.options import take
from captioner.predictions.user_files import check_output_file, write_lines
from dataset_scripts.readers.items import ReadOptions
from dataset_scripts.tables.names import SPLITS

if TYPE_CHECKING:
    from torch import Tensor

    from modeling_captioning.modeling_i3d import I3DModel

logger = logging.getLogger(__name__)

_I3D_PREPROCESSING = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"longest_edge": 224}}
_REMEDY = "give an RGB I3D state dict, such as rgb_imagenet.pt of the pytorch-i3d project"
# Parts of our names for I3D's parameters, and what the checkpoint calls them.
_THEIR_NAMES = {
    "stem.0": "Conv3d_1a_7x7",
    "stem.1": "Conv3d_2b_1x1",
    "stem.2": "Conv3d_2c_3x3",
    "blocks.": "Mixed_",
    "point": "b0",
    "wide.0": "b1a",
    "wide.1": "b1b",
    "narrow.0": "b2a",
    "narrow.1": "b2b",
    "pooled": "b3b",
    "convolution": "conv3d",
    "normalization": "bn",
    "classifier": "logits.conv3d",
}


def supertag_command(parser: ArgumentParser) -> Run:
    add_data_flags(parser, required=False)
    add = parser.add_argument
    add("--output", type=Path, metavar="FILE", help="write the tag file here (default: standard output)")
    add("--tag-file", type=Path, metavar="FILE", help="take the tags from this output of EasySRL, EasyCCG or depccg")
    add("--write-sentences", type=Path, metavar="FILE", help="only write the captions as a parser's input")
    add("--overwrite", action="store_true", help="replace the file to write if it exists")
    add("--evaluate", type=Path, metavar="FILE", help="score the bundled tagger on gold sentences, as word||TAG")
    add("--json", action="store_true", help="print the score, or the counts, as one JSON object")
    return _supertag


def _supertag(args: Namespace) -> None:
    _check_supertag_flags(args)
    if not (args.write_sentences or args.tag_file):
        logger.info("Using the CPU, which is quick enough for the tagger.")
    if args.evaluate:
        result, summary = _score_tagger(args.evaluate)
    elif args.write_sentences:
        result, summary = _write_sentences(args)
    else:
        result, summary = _tag(args)
    stdout_holds_tags = not (args.evaluate or args.write_sentences or args.output or args.json)
    print(json.dumps(result) if args.json else summary, file=sys.stderr if stdout_holds_tags else sys.stdout)


def _check_supertag_flags(args: Namespace) -> None:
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


def _score_tagger(path: Path) -> tuple[dict, str]:
    from dataset_scripts.supertags.captions import load_tagger
    from dataset_scripts.supertags.parses import read_parses
    from dataset_scripts.supertags.tagger import score_tagger

    gold = read_parses(path).parses
    result = score_tagger(load_tagger().tag, gold)
    if not result["tokens"]:
        raise ValueError(f"{path} has no tagged words to score. Give a sentence a line, each token as word||TAG.")
    return result, f"Accuracy {result['accuracy']:.2f}% on {result['tokens']:,} tokens, punctuation left out"


def _write_sentences(args: Namespace) -> tuple[dict, str]:
    from dataset_scripts.supertags.captions import sentence_lines

    lines = sentence_lines(row["caption"] for row in _captions(args))
    write_lines(args.write_sentences, lines, args.overwrite)
    return {"sentences": len(lines)}, f"Wrote {len(lines):,} distinct sentences"


def _tag(args: Namespace) -> tuple[dict, str]:
    from dataset_scripts.supertags.captions import tag_captions, tag_file_lines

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


def _captions(args: Namespace) -> list[dict[str, str]]:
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


def download_tgif_command(parser: ArgumentParser) -> Run:
    from dataset_scripts.downloads import DownloadSettings

    add = parser.add_argument
    add("--data", required=True, type=Path, metavar="SOURCE", help="tgif-v1.0.tsv or its folder")
    add("--media", type=Path, metavar="FOLDER", help="where to save the GIFs (default: gifs/ beside the table)")
    add("--split", action="append", choices=SPLITS, help="only this split; repeatable (default: all)")
    add("--limit", type=int, metavar="N", help="only the first N links of each split (default: all)")
    add_flags(parser, DownloadSettings)
    add("--json", action="store_true", help="print one JSON object")
    return _download_tgif


def _download_tgif(args: Namespace) -> int:
    from dataset_scripts.downloads import GONE_LIST, DownloadSettings, download_gifs
    from dataset_scripts.readers import token_files
    from dataset_scripts.readers.annotations import read_annotations

    settings = DownloadSettings(**take(keywords(args), DownloadSettings))
    if args.limit is not None and args.limit < 1:
        raise ValueError(f"--limit is {args.limit}; it must be 1 or more.")
    annotations = read_annotations(args.data)
    if annotations.format != token_files.TgifTable.name:
        raise ValueError(f"{args.data} is not a TGIF table. Each line needs a link to a GIF, a tab and a caption.")
    if absent := set(args.split or ()).difference(annotations.splits):
        raise ValueError(f"{args.data} has no {min(absent)} split. Put the split lists in splits/ beside the table.")
    names = {
        token_files.link_of(item): Path(item.file).name
        for split in args.split or annotations.splits
        for item in annotations.splits[split][: args.limit]
    }
    folder = args.media.expanduser() if args.media else Path(annotations.sources[0]).parent / "gifs"
    report = download_gifs(names, folder, settings)
    if args.json:
        print(json.dumps({"folder": str(folder), **asdict(report)}))
    else:
        print(f"{report.downloaded + report.present:,} GIFs are in {folder} ({report.downloaded:,} new).")
        if report.gone:
            print(f"{len(report.gone):,} are gone, as listed in {folder / GONE_LIST}. Train with --skip-unusable.")
    if not report.failed:
        return 0
    link, reason = next(iter(report.failed.items()))
    logger.warning(
        "%s links failed for now, such as %s (%s), and %s were not tried. Run the same command again later.",
        *(f"{len(report.failed):,}", link, reason, f"{report.untried:,}"),
    )
    return 1


def convert_i3d_command(parser: ArgumentParser) -> Run:
    parser.add_argument("checkpoint", type=Path, help="a PyTorch state dict, such as rgb_imagenet.pt")
    parser.add_argument("--output-dir", type=Path, required=True, help="a new or empty folder")
    parser.add_argument("--num-frames", type=int, default=64, help="frames to sample from a clip (default: 64)")
    return _convert_i3d


def _convert_i3d(args: Namespace) -> None:
    folder = args.output_dir.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{args.output_dir}: it exists and is not an empty folder; choose another --output-dir")
    model = _i3d_from(args.checkpoint, args.num_frames)
    with model_files(folder) as scratch:
        model.save_pretrained(scratch)
        (scratch / "preprocessor_config.json").write_text(json.dumps(_I3D_PREPROCESSING, indent=2), encoding="utf-8")
    print(args.output_dir)


def _i3d_from(checkpoint: Path, num_frames: int) -> "I3DModel":
    from modeling_captioning.configuration_captioning import I3DConfig
    from modeling_captioning.modeling_i3d import I3DModel

    theirs = _load_tensors(checkpoint)
    model = I3DModel(I3DConfig(num_frames=num_frames, num_classes=len(theirs.get("logits.conv3d.weight", ()))))
    for name, target in model.state_dict().items():
        if name.endswith("num_batches_tracked"):
            continue
        their_name = re.sub("|".join(map(re.escape, _THEIR_NAMES)), lambda part: _THEIR_NAMES[part[0]], name)
        if their_name not in theirs:
            raise ValueError(f"{checkpoint}: it has no {their_name}; {_REMEDY}")
        tensor = theirs.pop(their_name)
        if name == "classifier.weight":
            tensor = tensor.flatten(1)
        if name == "stem.0.convolution.weight" and tensor.shape[1:2] == (2,):
            raise ValueError(f"{checkpoint}: it is the optical-flow network; {_REMEDY}")
        if tensor.shape != target.shape:
            raise ValueError(f"{checkpoint}: {their_name} is {list(tensor.shape)}, not {list(target.shape)}; {_REMEDY}")
        if not tensor.isfinite().all():
            raise ValueError(f"{checkpoint}: {their_name} holds NaN or infinity; download the checkpoint again")
        target.copy_(tensor.detach())
    if unused := sorted(name for name in theirs if not name.endswith("num_batches_tracked")):
        raise ValueError(f"{checkpoint}: I3D has no place for {unused[0]}; {_REMEDY}")
    return model


def _load_tensors(checkpoint: Path) -> dict[str, "Tensor"]:
    import torch

    if not checkpoint.is_file():
        raise ValueError(f"{checkpoint}: there is no such file; {_REMEDY}")
    with checkpoint.open("rb") as stream:
        try:
            state = torch.load(stream, map_location="cpu", weights_only=True)
        except Exception as error:  # Damaged files fail in many ways, and torch's own advice is to load unsafely.
            raise ValueError(
                f"{checkpoint}: it is damaged, or holds objects besides tensors, which are never loaded; {_REMEDY}"
            ) from error
    # Training scripts often nest the weights, and DataParallel prefixes their names.
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(state, Mapping):
            state = state.get(key, state)
    if not isinstance(state, Mapping) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise ValueError(f"{checkpoint}: it is not a state dict; {_REMEDY}")
    return {str(name).removeprefix("module."): tensor for name, tensor in state.items()}
