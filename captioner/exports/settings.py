"""What an export's script needs beside the graphs: how to read media, and how to spell."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.dynamic_module_utils import get_relative_import_files

from captioner.exports import caption
from modeling_captioning import media
from modeling_captioning.processing_captioning import CaptioningProcessor
from modeling_captioning.styling import apply_style
from modeling_captioning.vocabulary import kind_of

READER_NAME = "caption_media"


def write_script(folder: Path) -> None:
    """It reads media with a copy of the very code that the model was trained with, which needs no torch."""
    (folder / READER_NAME).mkdir()
    for file in map(Path, {media.__file__, *get_relative_import_files(media.__file__)}):
        shutil.copyfile(file, folder / READER_NAME / file.name)
    script = (
        Path(caption.__file__).read_text(encoding="utf-8").replace("from modeling_captioning.", f"from {READER_NAME}.")
    )
    (folder / "caption.py").write_text(script, encoding="utf-8")


def write_settings(predictor: Any, folder: Path) -> None:
    """Into a folder that holds the graphs."""
    config, processor = predictor.model.config, predictor.processor
    settings = {
        "format_version": caption.FORMAT_VERSION,
        **processor.pixel_settings(),
        "channels": config.encoded_size,
        "graphs": sorted(file.stem for file in folder.glob("*.onnx")),
        "reads_middle_frame": predictor.model.is_pretrained,
        "confidence_kind": None if predictor.ngram_frequencies() is None else predictor.confidence_kind(),
    }
    (folder / "export.json").write_text(json.dumps(settings | _spelling(processor)), encoding="utf-8")


def _spelling(processor: CaptioningProcessor) -> dict[str, Any]:
    """Tables, so that the script needs neither the tokenizer nor its rules."""
    tokenizer, special = processor.tokenizer.backend_tokenizer, processor.tokenizer.added_tokens_decoder
    words = ["" if token in special else tokenizer.id_to_token(token) for token in range(len(processor.tokenizer))]
    if (kind := kind_of(processor.tokenizer)) == "typed":
        ending = tokenizer.decoder.decode(["x"]).removeprefix("x")
        return {"is_bytes": True, "vocabulary": [word.encode().hex() for word in words], "ending": ending}
    if kind == "subword":
        byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        vocabulary = [bytes(map(byte_of.__getitem__, word)).hex() for word in words]
        return {"is_bytes": True, "vocabulary": vocabulary, "ending": ""}
    style = processor.style or {}
    spellings: dict[Any, Any] = {}
    for word in filter(None, words if style else ()):
        # Inside a sentence, and at its start.
        forms = [apply_style(word, style | {"ending": "", "capital": capital}) for capital in (False, style["capital"])]
        spellings |= {word: forms} if forms != [word, word] else {}
    return {
        "is_bytes": False,
        "vocabulary": words,
        "unspaced": {
            word: True
            for token, word in enumerate(words)
            if word != "'s" and word and " " not in tokenizer.decode([token, token])
        },
        "style": {"spellings": spellings, "marks": style.get("marks", {}), "ending": style.get("ending", "")},
    }
