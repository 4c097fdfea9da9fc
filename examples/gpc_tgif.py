"""One row of Table 4 in "Language Resource Efficient Learning for Captioning" (Chen et al., 2021).

    python examples/gpc_tgif.py tgif --backbone i3d --objective gpc --output-dir tgif-gpc

docs/datasets.md says how to download the GIFs and convert I3D. The settings are those of the recipe `gpc-tgif`.
Many of TGIF's links are dead, so the score is on fewer GIFs than the paper's.
"""

from paper_row import parser_for, run_row

PAPER = {"xe": 45.6, "scst": 49.8, "gpc": 52.1}  # CIDEr on the test split.

if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--backbone", required=True, help="the folder that `captioner convert-i3d` wrote")
    parser.add_argument("--objective", choices=PAPER, default="gpc")
    args, flags = parser.parse_known_args()
    run_row(args, ["--recipe", "gpc-tgif", "--backbone", args.backbone, "--skip-unusable", *flags], "all", PAPER)
