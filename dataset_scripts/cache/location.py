"""Where derived files are kept: never in a data folder, which may be shared or read-only."""

import os
from pathlib import Path


def cache_root() -> Path:
    if chosen := os.environ.get("CAPTIONER_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "captioner"
