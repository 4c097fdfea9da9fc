"""Image and video captioners for transformers. Importing this package registers them with the Auto classes."""

from .configuration_captioning import CaptionerConfig
from .loading import register_architecture
from .modeling_base import Captioner
from .modeling_lstm import LstmCaptionerConfig, LstmCaptionerForConditionalGeneration
from .modeling_mlaic import MlaicConfig, MlaicForConditionalGeneration
from .modeling_transformer import TransformerCaptionerConfig, TransformerCaptionerForConditionalGeneration
from .modeling_vlm import VlmCaptionerConfig, VlmCaptionerForConditionalGeneration
from .processing_captioning import CaptioningProcessor

__all__ = [
    "Captioner",
    "CaptionerConfig",
    "CaptioningProcessor",
    "LstmCaptionerConfig",
    "LstmCaptionerForConditionalGeneration",
    "MlaicConfig",
    "MlaicForConditionalGeneration",
    "TransformerCaptionerConfig",
    "TransformerCaptionerForConditionalGeneration",
    "VlmCaptionerConfig",
    "VlmCaptionerForConditionalGeneration",
    "register_architecture",
]

register_architecture("lstm", LstmCaptionerForConditionalGeneration)
register_architecture("mlaic", MlaicForConditionalGeneration)
register_architecture("transformer", TransformerCaptionerForConditionalGeneration)
register_architecture("vlm", VlmCaptionerForConditionalGeneration)
