"""Image and video captioners for transformers. Importing this package registers them with the Auto classes."""

from .configuration_captioning import LstmCaptionerConfig, MlaicConfig
from .loading import pipeline
from .loading import register as _register
from .modeling_lstm import LstmCaptionerForConditionalGeneration
from .modeling_mlaic import MlaicForConditionalGeneration
from .processing_captioning import CaptioningProcessor

__all__ = [
    "CaptioningProcessor",
    "LstmCaptionerConfig",
    "LstmCaptionerForConditionalGeneration",
    "MlaicConfig",
    "MlaicForConditionalGeneration",
    "pipeline",
]

_register()
