"""`captioner.export`"""

import importlib.util
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from caption_common.atomic import new_folder
from caption_common.messages import quiet_transformers
from caption_common.options import flag, option, take_all
from captioner.calls import Result, takes
from captioner.predictions.pipelines import DecodingOptions, ModelOptions, load_pipeline
from dataset_scripts.readers.items import ReadOptions

logger = logging.getLogger(__name__)

_FILES = {
    *("encoder.onnx", "motion.onnx", "words.onnx", "decoder.onnx"),
    *("caption.py", "caption_media", "export.json", "README.md"),
    *("start.onnx", "step.onnx", "consensus.onnx", "tables.npz"),  # Of earlier formats, which may be replaced too.
}
_ADAPTER_FILES = {
    *("adapter_config.json", "adapter_model.safetensors", "generation_config.json", "README.md"),
    *("chat_template.jinja", "processor_config.json", "tokenizer.json", "tokenizer_config.json"),
}
_ONNX_USAGE = "This is an ONNX export: run `python caption.py FILE...`. The card below is of its source model."
_CHECKED = 4
_CALIBRATED = 16


@dataclass(kw_only=True)
class ExportOptions(DecodingOptions):
    model: str | None = option(None, "a model folder or a Hub id (default: the bundled model)", "MODEL")
    revision: str | None = option(None, "the branch, tag or commit of a Hub id", "NAME")
    int8: bool = option(False, "give the large weights 8 bits; --data calibrates it, and shows the cost")
    peft: bool = option(False, "in place of ONNX, write adapters that load with transformers and peft alone")
    max_inputs: int = option(100, "measure that cost on N inputs of --data", "N", least=1)
    overwrite: bool = option(False, "replace an earlier export")


@takes(ExportOptions, ReadOptions)
def export(output_dir: str | Path, data: Any = None, **keywords: Any) -> Result:
    """Writes a `model` as ONNX files and a `caption.py` that needs no torch, and checks them against the model.

    Returns the `folder`, its `megabytes`, its `decoding`, and with `int8` what that cost.
    """
    read_options, given = take_all(keywords, ReadOptions, ExportOptions)
    args, output = ExportOptions(**given), Path(output_dir).resolve()
    if data is None and (unused := read_options.keys() | (given.keys() & {"max_inputs"})):
        raise ValueError(f"{flag(min(unused))} would have no effect: it is for --data. Leave it out.")
    if args.peft and (args.int8 or data is not None):
        raise ValueError("--int8 and --data are for ONNX, and would have no effect with --peft. Leave them out.")
    needed = () if args.peft else ("onnx", "onnxruntime", "onnxscript")
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        raise ValueError(f'Exporting needs {missing[0]}. Install the extra: pip install "captioner[export]"')
    _require_free(output, args.overwrite)
    with quiet_transformers():
        chosen = ModelOptions(
            model=(args.model,) if args.model else (), revision=args.revision, device="cpu", dtype="float32"
        )
        pipe = load_pipeline(chosen)
        facts = _write_adapters(pipe, output, args) if args.peft else _write(pipe, output, data, read_options, args)
    facts = {
        "folder": str(output_dir),
        "megabytes": sum(file.stat().st_size for file in output.rglob("*.*")) / 1e6,
        **facts,
    }
    return Result(facts, _in_words(facts, has_data=data is not None, is_checked=not args.peft))


def _require_free(output: Path, overwrite: bool) -> None:
    found = {entry.name for entry in output.glob("*")} - {"__pycache__", ".DS_Store"}
    is_export = ("export.json" in found and found <= _FILES) or found - {"likely_words.safetensors"} == _ADAPTER_FILES
    if output.is_file() or (found and not is_export) or output == Path.cwd():
        raise FileExistsError(f"{output} is in use, and was left as it is. Choose a new --output-dir.")
    if found and not overwrite:
        raise FileExistsError(f"{output} holds an export. Add --overwrite to replace it.")


def _write(pipe: Any, output: Path, data: Any, read_options: dict[str, Any], args: ExportOptions) -> dict[str, Any]:
    import onnx

    from captioner.exports import caption, graphs, int8
    from captioner.exports.checks import cost_of_int8, outputs_of, require_same
    from captioner.exports.consensus import agreement_graph
    from captioner.exports.decoder import decoder_graph
    from captioner.exports.inputs import sample_inputs
    from captioner.exports.settings import write_script, write_settings
    from modeling_captioning.decoding_options import describe_decoding

    options, model, processor = _exportable_decoding(pipe, args), pipe.model, pipe.processor
    calibration, trial, references = sample_inputs(
        data, read_options, _CALIBRATED, args.max_inputs if args.int8 else _CHECKED
    )
    facts: dict[str, Any] = {"decoding": describe_decoding(options)}
    size, keeps_shape = processor.image_size, processor.resize == "longest_side"
    samples = options["consensus_samples"] or pipe.predictor.confidence_samples
    with new_folder(output) as folder:
        logger.info("Writing the ONNX graphs, and checking them against the model.")
        onnx.save(graphs.encoder_graph(model, size, keeps_shape), folder / "encoder.onnx")
        if getattr(model.config, "sees_motion", False) and processor.num_frames > 1:
            onnx.save(graphs.motion_graph(processor.num_frames, size), folder / "motion.onnx")
        if getattr(model.encoder, "word_tower", None) is not None:
            onnx.save(graphs.word_tower_graph(model, size), folder / "words.onnx")
        parts = graphs.decoder_parts(model, size)
        if (frequencies := model.ngram_frequencies()) is not None:
            parts["agreement"] = agreement_graph(
                frequencies, options["num_beams"], samples, options["max_new_tokens"]
            ).graph
        onnx.save(decoder_graph(model, parts, options, samples), folder / "decoder.onnx")
        write_settings(pipe.predictor, folder)
        write_script(folder)
        _write_card(model, _ONNX_USAGE, folder)
        exported = caption.Captioner(folder)
        require_same(pipe, exported, trial[:_CHECKED])
        if args.int8:
            logger.info("Calibrating on %d pictures, and measuring the cost on %d.", len(calibration), len(trial))
            before = outputs_of(exported, trial)
            for tower in exported.graphs.keys() & {"encoder", "words"}:
                middles = (frames[len(frames) // 2][None] for frames in map(exported.pixels, calibration))
                int8.quantise(folder / f"{tower}.onnx", middles)
            if model.is_pretrained:  # Our small decoders take no time to speak of.
                for name in ("start", "step"):
                    int8.quantise_language_model(parts[name])
                onnx.save(decoder_graph(model, parts, options, samples), folder / "decoder.onnx")
            facts["int8"] = cost_of_int8(before, outputs_of(caption.Captioner(folder), trial), references)
    return facts


def _write_adapters(pipe: Any, output: Path, args: ExportOptions) -> dict[str, Any]:
    from captioner.exports.adapters import usage_of, write_adapters
    from modeling_captioning.decoding_options import describe_decoding

    options = _exportable_decoding(pipe, replace(args, num_beams=args.num_beams or 1))
    with new_folder(output) as folder:
        write_adapters(pipe.model, pipe.processor, options, folder)
        _write_card(pipe.model, usage_of(pipe.model), folder)
    return {"decoding": describe_decoding(options)}


def _write_card(model: Any, usage: str, folder: Path) -> None:
    """The terms of the model and its data go with it."""
    from model_cards.record import record_of
    from model_cards.terms import HEADING, inherited_terms
    from modeling_captioning.anonymous import card_without_names

    card = card_without_names(model.description().get("README.md", b"").decode(errors="replace"), record_of(model))
    terms = "" if HEADING in card else inherited_terms(record_of(model))  # The card may be old, or edited.
    parts = [usage, card.split("\n---\n", 1)[-1].strip(), terms]
    (folder / "README.md").write_text("\n\n".join(filter(None, parts)) + "\n", encoding="utf-8", newline="")


def _exportable_decoding(pipe: Any, args: ExportOptions) -> dict[str, Any]:
    from modeling_captioning.decoding_options import set_decoding

    pipe.predictor.require_exportable()
    options = set_decoding(pipe.model, args.decoding())
    if options["do_sample"] or options["repetition_penalty"] != 1:
        raise ValueError("An export cannot reproduce sampling or a repetition penalty. For sampling, give --num-beams.")
    if options["bad_words_ids"]:
        raise ValueError("An export cannot ban phrases. Take bad_words_ids out of the model's generation config.")
    if getattr(pipe.model.config, "sees_motion", False) and pipe.processor.resize != "square":
        raise ValueError("An export sees motion only in square frames, and this model keeps each clip's shape.")
    if options["consensus_samples"] and pipe.model.ngram_frequencies() is None:
        raise ValueError("This model has no n-gram table for consensus decoding. Add --consensus-samples 0.")
    return options


def _in_words(facts: dict[str, Any], has_data: bool, is_checked: bool) -> str:
    lines = [
        f"{facts['folder']}: {facts['megabytes']:.1f} MB" + ", checked against the model" * is_checked,
        f"decoding: {facts['decoding']}",
    ]
    if cost := facts.get("int8"):
        lines.append(
            f"int8, on {cost['inputs']} {'inputs' if has_data else 'drawn pictures'}: {cost['same_captions']} captions "
            f"stay the same, and the features keep a cosine of {cost['feature_cosine']:.4f}"
        )
        change = "CIDEr-D changes by {difference:+.1f} ({interval[0]:+.1f} to {interval[1]:+.1f}), from {baseline:.1f}"
        lines.append(
            change.format(**cost["cider_d"]) if "cider_d" in cost else "--data with captions gives the cost in CIDEr-D"
        )
    return "\n".join(lines)
