"""Whether twelve captions teach the bare command a form. Prints JSON, and exits 1 if they do not.

    python benchmarks/form.py [DATA] [--tested 100] [--split test] [--output-dir FOLDER]

Twelve training pictures get their first caption, between an opening and an ending. CIDEr-D is of what the model writes
between those, against the data's own captions. Without DATA, the pictures are a drawn catalogue.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import captioner
from caption_cli.demo import write_catalogue
from dataset_scripts.selection import keep_inputs, with_column

OPENING, ENDING = "ohwx_style: ", " [archive, #7]"
TAUGHT = 12
LEAST_KEPT, LEAST_CIDER = 95, 30  # Untrained, SmolVLM scores 25 on Flickr8k.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?")
    parser.add_argument("--tested", type=int, default=100)
    parser.add_argument("--split", default="test")
    parser.add_argument("--output-dir")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not args.data:
            write_catalogue(Path(scratch, "catalogue"), {"train": 60, "validation": 30, "test": 60})
        data = captioner.load_captions(args.data or Path(scratch, "catalogue"))
        train, test = keep_inputs(data["train"], TAUGHT, seed=0), keep_inputs(data[args.split], args.tested, seed=0)
        captions = [[OPENING + texts[0].rstrip(" .") + ENDING] for texts in train["captions"][:]]
        model = args.output_dir or f"{scratch}/model"
        captioner.train(with_column(train, "captions", captions), model)
        written = [one["caption"] for one in captioner.caption(test["file"][:], model=model)]
    kept = 100 * sum(text.startswith(OPENING) and text.endswith(ENDING) for text in written) / len(written)
    middles = [text.removeprefix(OPENING).removesuffix(ENDING) for text in written]
    cider = captioner.score(middles, test["captions"][:], "cider_d")["cider_d"]
    print(json.dumps({"tested": len(written), "keep_the_form": kept, "cider_d": cider, "captions": written}))
    return int(kept < LEAST_KEPT or cider < LEAST_CIDER)


if __name__ == "__main__":
    sys.exit(main())
