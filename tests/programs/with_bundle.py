"""Runs the command with another folder as the bundled model, from which every run then starts."""

import sys
from pathlib import Path

from caption_cli.main import main
from captioner.runs import choice
from modeling_captioning import bundled

bundled.FOLDER = Path(sys.argv[1])
choice.start_and_reason = lambda *_: ("bundled", "whatever the captions")
sys.exit(main(sys.argv[2:]))
