"""The options that name a model and say how it decodes, the pipeline that they give, and the model's digest."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from caption_common.messages import quiet_transformers
from caption_common.options import option, options_of

logger = logging.getLogger(__name__)

CONFIDENCE_HELP = "add how sure the model is, from 0 to 1: a probability, or a ranking that only orders captions"
_CONFIDENCE_NOTICES = {
    "probability": "The confidence is a probability: the chance that the caption is good.",
    "ranking": "The confidence is a ranking: it only orders captions. To make it a probability, run `captioner "
    "evaluate --calibrate` on 200 or more captioned pictures that the model has not learnt from.",
}

DETAILED_PROMPT = "Describe this picture in detail."
# The first that a folder has. transformers, too, passes over the pickles if there are safetensors.
_WEIGHTS = ("*model*.safetensors", "*model*.bin", "decoder.safetensors")

_model = partial(option, group="the model")
_decoding = partial(option, None, group="decoding (the defaults are saved with the model)")


@dataclass(kw_only=True)
class DecodingOptions:
    num_beams: int | None = _decoding("1 decodes greedily", "N")
    length_penalty: float | None = _decoding("the higher, the longer the captions of beam search", "X")
    consensus_samples: int | None = _decoding("pick the beam most like N samples; 0 picks the likeliest", "N")
    do_sample: bool | None = _decoding("sample a caption")
    temperature: float | None = _decoding("for sampling", "X")
    top_k: int | None = _decoding("for sampling", "N")
    top_p: float | None = _decoding("for sampling", "X")
    max_new_tokens: int | None = _decoding("the longest caption, with its end token", "N")
    no_repeat_ngram_size: int | None = _decoding("forbid any N tokens to occur twice", "N")

    def decoding(self) -> dict[str, Any]:
        given = {name: value for name in options_of(DecodingOptions) if (value := getattr(self, name)) is not None}
        if not self.do_sample and given.keys() & {"temperature", "top_k", "top_p"}:
            raise ValueError("--temperature, --top-k and --top-p shape sampling. Add --do-sample, or leave them out.")
        return given


@dataclass(kw_only=True)
class ModelOptions(DecodingOptions):
    model: tuple[str, ...] = _model(
        (),
        "a model folder or a Hub id (default: the bundled model); several form an ensemble",
        "MODEL",
        action="append",
    )
    prompt: str | None = _model(None, "what to ask a model of transformers; with no --model, SmolVLM is asked", "TEXT")
    detailed: bool = _model(False, "as --prompt, with a request for a detailed description")
    image_processor: dict[str, Any] | None = _model(None, "for a model of transformers: settings to change", "YAML")
    revision: str | None = _model(None, "the branch, tag or commit of a Hub id", "NAME")
    device: str | None = _model(None, "such as cpu, cuda or cuda:1 (default: the best there is)", "NAME", read=str)
    dtype: Literal["float32", "bfloat16", "float16"] | None = _model(None, "default: as saved")
    batch_size: int = _model(32, "files captioned at once", "N", least=1)
    seed: int = _model(0, "for sampling", "N")

    def request(self) -> str | None:
        if self.detailed and self.prompt is not None:
            raise ValueError("--detailed is a --prompt of its own. Give one of them.")
        return DETAILED_PROMPT if self.detailed else self.prompt

    def sources(self) -> list[str | None]:
        """The folder or Hub id of each model, or None for the bundled one."""
        if not self.model and self.request() is not None:
            return [_chat_model()]
        return [None if name == "bundled" and not Path(name).exists() else name for name in self.model] or [None]


def _chat_model() -> str:
    from modeling_captioning import modeling_vlm

    return modeling_vlm.DEFAULT_VLM


def pipeline(
    model: Any = None, *, prompt: str | None = None, image_processor: dict[str, Any] | None = None, **options: Any
) -> Any:
    """A pipeline that captions pictures and clips with a model of any kind.

    Args:
        model: One of this package's models or of transformers, the folder or Hub id of one, or a `StockCaptioner`.
            By default, the bundled model. A list of this package's models is an ensemble.
        prompt: For a model of transformers. By default, the one that it was trained with.
            With no model, SmolVLM is asked.
        image_processor: For a model of transformers: settings to change in its image processor.
        options: `processor`, `device`, `dtype`, `revision`, `token`, `batch_size`, and defaults for each call, such as
            `num_beams`.

    Example:
        captioner.pipeline("my-captioner")("photo.jpg")  # [{"generated_text": "a dog runs on the grass"}]
    """
    from modeling_captioning.model_folder import TASK
    from modeling_captioning.pipeline_captioning import CaptioningPipeline
    from trainers.loading import for_captioning

    model = _chat_model() if model is None and prompt is not None else model
    settings = {name: options.pop(name, None) for name in ("processor", "dtype", "revision", "token")}
    settings |= {"prompt": prompt, "image_processor": image_processor or None}
    given = {name: value for name, value in settings.items() if value is not None}
    return CaptioningPipeline(for_captioning(model, options.get("device"), **given), task=TASK, **options)


@quiet_transformers()
def load_pipeline(args: ModelOptions) -> Any:
    import torch

    from modeling_captioning.devices import advising, best_device, describe_device

    if args.device is not None:
        try:
            torch.empty(0, device=args.device)
        except (AssertionError, ImportError, RuntimeError) as error:
            raise ValueError(f"Cannot use --device {args.device}: {str(error).splitlines()[0]}. Try cpu.") from error
    options = {name: getattr(args, name) for name in ("image_processor", "revision", "dtype")}
    with advising("Loading the model", "Free the device, or add --dtype bfloat16 or --device cpu."):
        pipe = pipeline(args.sources(), prompt=args.request(), device=args.device or best_device(), **options)
    logger.info("Using %s.", describe_device(pipe.model.device))
    torch.manual_seed(args.seed)
    return pipe


def confidence_options(pipe: Any) -> dict[str, Any]:
    """What asks `pipe` for its confidence. Says which kind that is, or refuses a model that has none."""
    logger.info("%s", _CONFIDENCE_NOTICES[pipe.model.confidence_kind()])
    return {"return_confidence": True}


def several_captions(pipe: Any, decoding: dict[str, Any], count: int) -> dict[str, Any]:
    """What asks `pipe` for up to `count` captions. The beam is widened, unless `decoding` sets it or samples."""
    if decoding.get("do_sample"):
        return {"num_return_sequences": count}
    beams = decoding.get("num_beams") or max(count, pipe.model.decoding()["num_beams"])
    return {"num_beams": beams, "num_return_sequences": min(count, beams)}


def model_digest(args: ModelOptions, prompt: str | None, *affixes: str) -> str:
    """Of the weights as they are stored, so it is the same in any folder, on any device and in any dtype."""
    from dataset_scripts.cache import file_digests
    from dataset_scripts.readers.marks import short_digest

    weights = sorted(file_digests(_weight_files(model, args.revision)) for model in args.sources())
    return short_digest(json.dumps([weights, prompt, *(affixes if any(affixes) else ())]))


def _weight_files(model: str | None, revision: str | None) -> list[str]:
    folder = folder_of(model, revision).absolute()
    for pattern in _WEIGHTS:
        if files := sorted(folder.glob(pattern)):
            return list(map(str, files))
    raise ValueError(f"Cannot find the files that hold the weights of {model}. Save it with save_pretrained.")


def folder_of(model: str | None, revision: str | None) -> Path:
    """Where a model's files are. It must have been loaded, which downloads it. None is the bundled one."""
    from modeling_captioning import bundled
    from modeling_captioning.model_folder import optional_file

    if model is None:
        return bundled.FOLDER
    for name in ("adapter_config.json", "config.json"):
        with suppress(ConnectionError):  # The cache need not know that a model lacks the other one.
            if config := optional_file(model, name, revision=revision, local_files_only=True):
                return config.parent
    return Path(model)
