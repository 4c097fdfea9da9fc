"""What Hugging Face's Inference Endpoints run. They import this file by its path, so it imports no sibling."""

import base64
from typing import Any

from transformers import pipeline


class EndpointHandler:
    def __init__(self, path: str = ".") -> None:
        self.pipeline = pipeline("image-captioning", model=path, trust_remote_code=True)

    def __call__(self, data: dict[str, Any]) -> Any:
        """`inputs` is a picture, a file in base64, stored features, or a list of those."""
        inputs, parameters = data.get("inputs"), data.get("parameters") or {}
        if not isinstance(parameters, dict):
            raise ValueError('parameters must be an object, such as {"num_beams": 3}.')
        if not self.pipeline.processor.feature_size:
            inputs = list(map(_media, inputs)) if isinstance(inputs, list) else _media(inputs)
        elif not isinstance(inputs, list):
            raise ValueError("This model reads stored features. Send them as lists of numbers.")
        return self.pipeline(inputs, **parameters)


def _media(given: Any) -> Any:
    """A client's text is never taken for a path or a URL."""
    if isinstance(given, bytes) or hasattr(given, "getbands"):
        return given
    try:
        encoded = given.partition(",")[2] if given.startswith("data:") else given
        return base64.b64decode("".join(encoded.split()), validate=True)
    except (AttributeError, ValueError):
        raise ValueError("inputs must be a picture, or a picture or clip in base64. Nothing is fetched.") from None
