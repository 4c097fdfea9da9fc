"""The settings of an I3D video backbone."""

from typing import Any

from transformers import PreTrainedConfig


class I3DConfig(PreTrainedConfig):
    """
    Args:
        hidden_size: Width of the features. Published weights have 1024; other multiples of 128 scale every layer.
        num_frames: How many frames to sample from a clip. The network itself takes any number.
        num_classes: Size of the action classifier, or 0 for none.
    """

    model_type = "i3d"

    hidden_size: int = 1024
    num_frames: int = 64
    num_classes: int = 0

    def __post_init__(self, **kwargs: Any) -> None:
        for name, least in (("hidden_size", 128), ("num_frames", 1), ("num_classes", 0)):
            value = getattr(self, name)
            if type(value) is not int or value < least:
                raise ValueError(f"I3D's {name} is {value!r}; give a whole number of {least} or more")
        if self.hidden_size % 128:
            raise ValueError(f"I3D's hidden_size is {self.hidden_size}; give a multiple of 128, usually 1024")
        super().__post_init__(**kwargs)
