"""Writes an ONNX export: the graphs, and what its script needs to read media and to spell.

All decoding is in the graphs, so another language only has to call them as `caption.py` does. `encoder.onnx` takes
`pixels` (1, 3, height, width), scaled as `export.json` says, and gives `features`. `words.onnx` and `motion.onnx`, if
they are there, give what is appended to those. `decoder.onnx` takes `features` and `with_confidence`, and gives
`tokens` and `confidence`. Each token's text is in the `vocabulary` of `export.json`, in hexadecimal if `is_bytes` is
true. Stored features, video backbones, models of transformers, sampling and repetition penalties are refused.
"""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

import onnx
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.dynamic_module_utils import get_relative_import_files

from captioner.exports import caption, decoder, graphs, int8
from captioner.exports.checks import cost_of_int8, outputs_of, own_outputs, require_same, sample_inputs
from modeling_captioning import media, words
from modeling_captioning.processing_captioning import CaptioningProcessor
from modeling_captioning.words import apply_style

logger = logging.getLogger(__name__)

READER_NAME = "caption_media"
_CHECKED = 4
_CALIBRATED = 8


def write_onnx(
    model: Any, options: dict[str, Any], folder: Path, data: Any, read_options: dict[str, Any], int8_inputs: int
) -> dict[str, Any]:
    """With `int8_inputs`, the weights get 8 bits, and it returns what that costs on so many inputs."""
    calibration, trial, references = sample_inputs(model, data, read_options, _CALIBRATED, int8_inputs or _CHECKED)
    processor = model.processor
    size, samples = processor.image_size, options["consensus_samples"] or model.confidence_samples
    logger.info("Writing the ONNX graphs, and checking them against the model.")
    onnx.save(graphs.encoder_graph(model, size, processor.resize == "longest_side"), folder / "encoder.onnx")
    if model.encoder.sees_motion and processor.num_frames > 1:
        onnx.save(graphs.motion_graph(processor.num_frames, size), folder / "motion.onnx")
    if model.word_tower is not None:
        onnx.save(graphs.word_tower_graph(model, size), folder / "words.onnx")
    parts = graphs.decoder_parts(model, size)
    if (frequencies := model.ngram_frequencies()) is not None:
        parts["agreement"] = graphs.agreement_graph(
            frequencies, options["num_beams"], samples, options["max_new_tokens"]
        ).graph
    onnx.save(decoder.decoder_graph(model, parts, options, samples), folder / "decoder.onnx")
    write_settings(model, folder)
    write_script(folder, reads_facts=bool(processor.context_columns))
    exported = caption.Captioner(folder, threads=1)
    require_same(model, exported, trial[:_CHECKED])
    if not int8_inputs:
        return {}

    logger.info("Calibrating on %d pictures, and measuring the cost on %d.", len(calibration), len(trial))
    model.encoder.is_exact = False  # The cost is against what `captioner caption` writes.
    before = own_outputs(model, trial)
    for tower in exported.graphs.keys() & {"encoder", "words"}:
        middles = (frames[len(frames) // 2][None] for frames in map(exported.pixels, calibration))
        int8.quantise(folder / f"{tower}.onnx", middles)
    if model.is_pretrained:  # Our small decoders take no time to speak of.
        for name in ("start", "step"):
            int8.quantise_language_model(parts[name])
        onnx.save(decoder.decoder_graph(model, parts, options, samples), folder / "decoder.onnx")
    return {"int8": cost_of_int8(before, outputs_of(caption.Captioner(folder, threads=1), trial), references)}


def write_script(folder: Path, reads_facts: bool) -> None:
    """It reads media with a copy of the very code that the model was trained with, which needs no torch."""
    (folder / READER_NAME).mkdir()
    files = {media.__file__, *get_relative_import_files(media.__file__), *[words.__file__] * reads_facts}
    for file in map(Path, files):
        shutil.copyfile(file, folder / READER_NAME / file.name)
    script = (
        Path(caption.__file__).read_text(encoding="utf-8").replace("from modeling_captioning.", f"from {READER_NAME}.")
    )
    (folder / "caption.py").write_text(script, encoding="utf-8")


def write_settings(model: Any, folder: Path) -> None:
    """Into a folder that holds the graphs."""
    config, processor = model.config, model.processor
    settings = {
        "format_version": caption.FORMAT_VERSION,
        **processor.pixel_settings(),
        "channels": config.encoded_size,
        "graphs": sorted(file.stem for file in folder.glob("*.onnx")),
        "reads_middle_frame": model.encoder.reads_middle_frame,
        "confidence_kind": None if model.ngram_frequencies() is None else model.confidence_kind(),
    }
    if processor.context_columns:
        settings |= {"context_columns": processor.context_columns, "line_break": processor.line_break_id()}
        processor.tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "export.json").write_text(json.dumps(settings | _spelling(processor)), encoding="utf-8")


def _spelling(processor: CaptioningProcessor) -> dict[str, Any]:
    """Tables, so that the script needs neither the tokenizer nor its rules."""
    tokenizer, special = processor.tokenizer.backend_tokenizer, processor.tokenizer.added_tokens_decoder
    tokens = ["" if token in special else tokenizer.id_to_token(token) for token in range(len(processor.tokenizer))]
    if (kind := processor.vocabulary_kind) == "typed":
        ending = tokenizer.decoder.decode(["x"]).removeprefix("x")
        return {"is_bytes": True, "vocabulary": [word.encode().hex() for word in tokens], "ending": ending}
    if kind == "subword":
        byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        vocabulary = [bytes(map(byte_of.__getitem__, word)).hex() for word in tokens]
        return {"is_bytes": True, "vocabulary": vocabulary, "ending": ""}
    style = processor.style or {}
    spellings: dict[Any, Any] = {}
    for word in filter(None, tokens if style else ()):
        # Inside a sentence, and at its start.
        forms = [apply_style(word, style | {"ending": "", "capital": capital}) for capital in (False, style["capital"])]
        spellings |= {word: forms} if forms != [word, word] else {}
    return {
        "is_bytes": False,
        "vocabulary": tokens,
        "unspaced": {
            word: True
            for token, word in enumerate(tokens)
            if word != "'s" and word and " " not in tokenizer.decode([token, token])
        },
        "style": {"spellings": spellings, "marks": style.get("marks", {}), "ending": style.get("ending", "")},
    }
