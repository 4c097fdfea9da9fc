"""Captioned pictures and clips, in whatever files they come, as `datasets` objects with one row schema."""

import importlib
from typing import Any

# Imported on first use, so that scoring, which only reads annotations, waits for neither datasets nor torch.
_MODULES = {
    "load_captions": "loading",
    "load_coco_karpathy": "loading",
    "load_tgif": "loading",
    "CocoKarpathyBuilder": "loading",
    "TgifBuilder": "loading",
    "keep_captions": "selection",
    "add_objects": "objects",
    "object_synonyms": "objects",
    "add_supertags": "supertags",
    "register_format": "readers.registry",
    "Format": "readers.format",
    "Item": "readers.items",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
