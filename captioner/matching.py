"""`captioner.image_match`"""

import os
from collections.abc import Iterable
from typing import Any

from caption_common.messages import notices_on_stderr, printable_errors, quiet_transformers


@notices_on_stderr()
@printable_errors()
def image_match(files: Any, captions: Any, model: str | os.PathLike[str] | None = None) -> list[float]:
    """How well each caption fits its picture or clip, with no reference: their cosine in SigLIP's space, ×100.

    `files` are paths or PIL images, or a `Dataset`. `model` is a SigLIP, by default google/siglip2-base-patch16-224.
    """
    from captioner.predictions.inputs import paths_in
    from dataset_scripts.checking import problems_of
    from trainers.image_match import matcher

    paths = paths_in(files)
    texts = list(captions) if isinstance(captions, Iterable) and not isinstance(captions, str) else [captions]
    if len(paths) != len(texts) or not all(isinstance(text, str) for text in texts):
        raise ValueError(f"There are {len(paths)} files and {len(texts)} captions. Give one text for each file.")
    if problems := problems_of(list(dict.fromkeys(paths))):
        raise ValueError(f"{problems[0].file}: {problems[0].reason}")
    if not paths:
        return []
    with quiet_transformers():
        return (100 * matcher(os.fspath(model or "")).cosines(paths, texts)).tolist()
