"""`captioner demo`: the bare command on pictures that it draws."""

import argparse
import logging
import shlex
from pathlib import Path

from caption_common.messages import printable, quiet_transformers

logger = logging.getLogger(__name__)

_USUAL_FOLDER = Path("captioner-demo")
_SPLITS = {"train": 40, "validation": 12}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    places = f"becomes the model folder, with its pictures and report beside it (default: {_USUAL_FOLDER})"
    parser.add_argument("--output-dir", type=Path, metavar="FOLDER", help=places)
    parser.add_argument("--offline", action="store_true", help="train the papers' models on shapes, with no download")


def run(args: argparse.Namespace) -> int:
    from caption_cli.demo_offline import demonstrate_papers
    from captioner.runs.folder import beside

    output = args.output_dir or _USUAL_FOLDER.with_name(_USUAL_FOLDER.name + "-offline" * args.offline)
    shown = beside(output, "pictures")
    with quiet_transformers():
        page = demonstrate_papers(output, shown) if args.offline else _demonstrate(output, shown)
    if page:
        model, pictures = (printable(shlex.quote(str(path))) for path in (output, shown))
        print(f"\nOpen this page to see the pictures beside their captions:\n  {page.resolve().as_uri()}")
        print(f"Try the model:\n  captioner caption --model {model} {pictures}")
        print(
            "These pictures are synthetic, so the scores say nothing about photos. To train on your own:\n"
            "  captioner train --data YOUR_FOLDER --output-dir my-captioner"
        )
    return 0


def _demonstrate(output: Path, shown: Path) -> Path | None:
    import tempfile

    import captioner
    from caption_cli.demo_catalogue import write_catalogue
    from caption_cli.demo_data import copy_pictures

    logger.info(
        "Drawing %d products, captioned in a shop's house style, and %d more to check the model on. Half of those have "
        "brands that it will not have seen. Then this runs `captioner train` with no other flag.",
        *_SPLITS.values(),
    )
    with tempfile.TemporaryDirectory() as scratch:
        write_catalogue(data := Path(scratch, "drawn-products"), _SPLITS)
        if captioner.train(data, output) is None:
            return None
        copy_pictures((data / "validation").iterdir(), shown)
        logger.info("Writing the page.")
        return captioner.report(output, data)
