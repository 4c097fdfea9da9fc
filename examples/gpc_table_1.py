"""One row of Table 1 in "Language Resource Efficient Learning for Captioning" (Chen et al., 2021).

    python examples/gpc_table_1.py coco --captions 1 --objective gpc --output-dir re-1-gpc

`coco` holds Karpathy's split: see docs/datasets.md. The settings are those of the recipe `gpc-coco`.
"""

from paper_row import parser_for, run_row

# CIDEr on Karpathy's test split, by the number of captions of each training photo.
PAPER = {
    "1": {"xe": 84.7, "scst": 88.4, "gpc": 96.2},
    "2": {"xe": 89.6, "scst": 96.3, "gpc": 105.7},
    "3": {"xe": 92.8, "scst": 100.5, "gpc": 106.8},
    "4": {"xe": 94.0, "scst": 105.4, "gpc": 109.6},
    "all": {"xe": 96.5, "scst": 110.4, "gpc": 110.8},
}

if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--captions", choices=PAPER, default="1")
    parser.add_argument("--objective", choices=PAPER["1"], default="gpc")
    args, flags = parser.parse_known_args()
    run_row(args, ["--recipe", "gpc-coco", *flags], args.captions, PAPER[args.captions])
