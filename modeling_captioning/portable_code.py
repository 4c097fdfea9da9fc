"""Copies this package's code into a model folder, so that the model loads where the package is not installed."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from transformers.dynamic_module_utils import get_relative_import_files

if TYPE_CHECKING:
    # transformers finds a model's code by reading its imports. These lead from any module to all the others.
    from .modeling_lstm import LstmCaptionerForConditionalGeneration  # noqa: F401
    from .modeling_mlaic import MlaicForConditionalGeneration  # noqa: F401
    from .pipeline_captioning import CaptioningPipeline  # noqa: F401


def code_files() -> list[Path]:
    return sorted({Path(file) for file in get_relative_import_files(__file__)})


def save_code(folder: str | Path) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    for file in code_files():
        shutil.copyfile(file, Path(folder) / file.name)
