"""One row of Table 4 in "A Multi-task Learning Approach for Image Captioning" (Zhao et al., 2018).

    python examples/mlaic_ablation.py coco --without objects --output-dir mlaic-without-objects

`coco` holds Karpathy's split and the instances files: see docs/datasets.md. The settings are those of the recipe
`mlaic-coco`. The supertags are model-labelled by the bundled tagger; the paper's came from EasySRL (--tag-file).
"""

from paper_row import parser_for, run_row

# CIDEr on Karpathy's test split, by the task that is left out.
PAPER = {
    "nothing": {"xe": 109.8, "scst": 119.1},
    "objects": {"xe": 107.7, "scst": 115.7},
    "syntax": {"xe": 109.2, "scst": 118.5},
}
TASKS = {
    "nothing": ["--objects", "labels"],
    "objects": ["--objects", "none"],
    "syntax": ["--objects", "labels", "--no-syntax"],
}

if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--without", choices=PAPER, default="nothing")
    parser.add_argument("--objective", choices=PAPER["nothing"], default="scst")
    args, flags = parser.parse_known_args()
    run_row(args, ["--recipe", "mlaic-coco", *TASKS[args.without], *flags], "all", PAPER[args.without])
