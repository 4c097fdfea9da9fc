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
    *("caption.py", "caption_media", "export.json", "tokenizer.json", "README.md"),
    *("start.onnx", "step.onnx", "consensus.onnx", "tables.npz"),  # Of earlier formats, which may be replaced too.
}
_STOCK_FILES = {
    *("generation_config.json", "README.md"),
    *("chat_template.jinja", "processor_config.json", "tokenizer.json", "tokenizer_config.json"),
}
_ADAPTER_FILES = _STOCK_FILES | {"adapter_config.json", "adapter_model.safetensors"}
_MERGED_FILES = _STOCK_FILES | {"config.json", "model.safetensors", "export.json"}
_ONNX_USAGE = "This is an ONNX export: run `python caption.py FILE...`. The card below is of its source model."


@dataclass(kw_only=True)
class ExportOptions(DecodingOptions):
    model: str | None = option(None, "a model folder or a Hub id (default: the bundled model)", "MODEL")
    revision: str | None = option(None, "the branch, tag or commit of a Hub id", "NAME")
    int8: bool = option(False, "give the large weights 8 bits; --data calibrates it, and shows the cost")
    peft: bool = option(False, "in place of ONNX, write adapters that load with transformers and peft alone")
    merged: bool = option(False, "in place of ONNX, teach a standard SmolVLM on --data, for llama.cpp, vLLM and so on")
    max_inputs: int = option(100, "measure the cost of --int8 or --merged on N inputs of --data", "N", least=1)
    overwrite: bool = option(False, "replace an earlier export")


@takes(ExportOptions, ReadOptions)
def export(output_dir: str | Path, data: Any = None, **keywords: Any) -> Result:
    """Writes a `model` as ONNX files and a `caption.py` that needs no torch, and checks them against the model.

    With `peft` it writes adapters, and with `merged` a standard SmolVLM. Returns the `folder`, its `megabytes`, its
    `decoding`, and with `int8` or `merged` what that cost.
    """
    from model_cards.exports import SourceCard

    read_options, given = take_all(keywords, ReadOptions, ExportOptions)
    args, output = ExportOptions(**given), Path(output_dir).resolve()
    if data is None and (unused := read_options.keys() | (given.keys() & {"max_inputs"})):
        raise ValueError(f"{flag(min(unused))} would have no effect: it is for --data. Leave it out.")
    if args.peft and (args.int8 or data is not None):
        raise ValueError("--int8 and --data are for ONNX, and would have no effect with --peft. Leave them out.")
    if args.merged and (args.int8 or args.peft):
        raise ValueError("--merged, --peft and --int8 are three kinds of export. Give one.")
    if args.merged and data is None:
        raise ValueError("--merged learns from your pictures, with and without captions. Give them as --data.")
    needed = () if args.peft or args.merged else ("onnx", "onnxruntime", "onnxscript")
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        raise ValueError(f'Exporting needs {missing[0]}. Install the extra: pip install "captioner[export]"')
    _require_free(output, args.overwrite)
    with quiet_transformers():
        chosen = ModelOptions(model=(args.model,) if args.model else (), revision=args.revision)
        model = load_pipeline(chosen if args.merged else replace(chosen, device="cpu", dtype="float32")).model
        options = _exportable_decoding(model, replace(args, num_beams=args.num_beams or 1) if args.peft else args)
        facts: dict[str, Any] = {"decoding": model.set_decoding({})}
        card, base = SourceCard.of(model), model.config.backbone_name
        with new_folder(output) as folder:
            if args.merged:
                from captioner.exports.merged import write_merged

                usage, base, facts = write_merged(model, folder, data, read_options, args.max_inputs)
            elif args.peft:
                from captioner.exports.adapters import write_adapters

                usage = write_adapters(model, options, folder)
            else:
                from captioner.exports.onnx_folder import write_onnx

                usage = _ONNX_USAGE
                facts |= write_onnx(model, options, folder, data, read_options, args.max_inputs if args.int8 else 0)
            kind = "merged" if args.merged else "peft" if args.peft else "onnx"
            (folder / "README.md").write_text(card.for_export(kind, base, usage), encoding="utf-8", newline="")
    facts = {
        "folder": str(output_dir),
        "megabytes": sum(file.stat().st_size for file in output.rglob("*.*")) / 1e6,
        **facts,
    }
    return Result(facts, _in_words(facts, has_data=data is not None, is_checked=kind == "onnx"))


def _require_free(output: Path, overwrite: bool) -> None:
    found = {entry.name for entry in output.glob("*")} - {"__pycache__", ".DS_Store"}
    is_onnx = "export.json" in found and found <= _FILES
    is_export = is_onnx or found - {"likely_words.safetensors"} in (_ADAPTER_FILES, _MERGED_FILES)
    if output.is_file() or (found and not is_export) or output == Path.cwd():
        raise FileExistsError(f"{output} is in use, and was left as it is. Choose a new --output-dir.")
    if found and not overwrite:
        raise FileExistsError(f"{output} holds an export. Add --overwrite to replace it.")


def _exportable_decoding(model: Any, args: ExportOptions) -> dict[str, Any]:
    model.require_exportable()
    model.set_decoding(args.decoding() | {"num_return_sequences": 1})
    options = model.decoding()
    if options["do_sample"] or options["repetition_penalty"] != 1:
        raise ValueError("An export cannot reproduce sampling or a repetition penalty. For sampling, give --num-beams.")
    if options["bad_words_ids"]:
        raise ValueError("An export cannot ban phrases. Take bad_words_ids out of the model's generation config.")
    if model.encoder.sees_motion and model.processor.resize != "square":
        raise ValueError("An export sees motion only in square frames, and this model keeps each clip's shape.")
    if options["consensus_samples"] and model.ngram_frequencies() is None:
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
    if "merged" in facts:
        lines.append(facts["merged"]["verdict"])
    return "\n".join(lines)
