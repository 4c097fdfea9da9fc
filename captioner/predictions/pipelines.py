"""The options that name a model and say how it decodes, and the pipeline that they give."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from caption_common.options import option, options_of

logger = logging.getLogger(__name__)

CONFIDENCE_HELP = "add how sure the model is, from 0 to 1: a probability, or a ranking that only orders captions"
_CONFIDENCE_NOTICES = {
    "probability": "The confidence is a probability: the chance that the caption is good.",
    "ranking": "The confidence is a ranking: it only orders captions. To make it a probability, run `captioner "
    "evaluate --calibrate` on 200 or more captioned pictures that the model has not learnt from.",
}

DETAILED_PROMPT = "Describe this picture in detail."
_LONGEST_ANSWER = 400  # tokens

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
    """
    from modeling_captioning import loading

    model = _chat_model() if model is None and prompt is not None else model
    sources = model if isinstance(model, list | tuple) else [model]
    hub_options = {name: options[name] for name in ("revision", "token") if options.get(name) is not None}
    if not (stock := [source for source in sources if not loading.is_ours(source, **hub_options)]):
        if prompt is not None or image_processor:
            raise ValueError(
                "This package's own models write as they were trained to, and take no prompt and no --image-processor. "
                "Leave it out, or leave out --model to ask SmolVLM."
            )
        return loading.pipeline(model, **options)
    if len(sources) > 1:
        name = stock[0] if isinstance(stock[0], str | Path) else type(stock[0]).__name__
        raise ValueError(f"{name} is a model of transformers, and an ensemble takes only this package's own.")
    return _stock_pipeline(stock[0], prompt=prompt, image_processor=image_processor, **options)


def _stock_pipeline(model: Any, **options: Any) -> Any:
    from modeling_captioning.pipeline_captioning import TASK, CaptioningPipeline
    from trainers import StockCaptioner

    names = ("processor", "prompt", "image_processor", "dtype", "revision", "token")
    settings = {name: value for name in names if (value := options.pop(name, None)) is not None}
    if isinstance(model, str | Path):
        model = StockCaptioner(model, **_suited(model, settings, options.get("device")) | settings)
        config = model.model.generation_config
        if "prompt" in settings and model.prompter.family == "chat":
            model.drops_cut_sentence = True
            if not (config.max_new_tokens or config.max_length):
                model.set_decoding({"max_new_tokens": _LONGEST_ANSWER})
    elif isinstance(model, StockCaptioner):
        if settings:
            raise ValueError(f"A StockCaptioner holds its own settings. Give {min(settings)} to that.")
    elif "dtype" in settings:
        raise ValueError("dtype applies when a model is loaded. For a model in memory, call model.to(dtype).")
    else:
        model = StockCaptioner(model, **settings) if settings else StockCaptioner.of(model, None)
    return CaptioningPipeline(model.model, predictor=model, task=TASK, **options)


def _suited(source: str | Path, settings: dict[str, Any], device: Any) -> dict[str, Any]:
    """Defaults for this machine. A model that this package has trained reads pictures as it did then."""
    import torch

    from modeling_captioning.devices import best_device
    from trainers.adapters.stock.machine import fastest_dtype, is_as_published, lighter_pictures

    hub_options = {name: settings[name] for name in settings.keys() & {"revision", "token"}}
    if not is_as_published(source, **hub_options):
        return {"dtype": "auto"}
    device = best_device() if device is None else torch.device("cpu" if device == -1 else device)
    suited = {"dtype": fastest_dtype(source, device, **hub_options)}
    if not settings.keys() & {"processor", "image_processor"}:
        suited["image_processor"] = lighter_pictures(source, device, **hub_options)
    return suited


def load_pipeline(args: ModelOptions) -> Any:
    import torch

    from modeling_captioning.devices import best_device, describe_device
    from modeling_captioning.memory import advising

    if args.device is not None:
        try:
            torch.empty(0, device=args.device)
        except (AssertionError, ImportError, RuntimeError) as error:
            raise ValueError(f"Cannot use --device {args.device}: {str(error).splitlines()[0]}. Try cpu.") from error
    options = {name: getattr(args, name) for name in ("image_processor", "revision", "dtype")}
    with advising("Loading the model", "Free the device, or add --dtype bfloat16 or --device cpu."):
        pipe = pipeline(args.sources(), prompt=args.request(), device=args.device or best_device(), **options)
    logger.info("Using %s.", describe_device(pipe.predictor.device))
    torch.manual_seed(args.seed)
    return pipe


def confidence_options(pipe: Any) -> dict[str, Any]:
    """What asks `pipe` for its confidence. Says which kind that is, or refuses a model that has none."""
    logger.info("%s", _CONFIDENCE_NOTICES[pipe.predictor.confidence_kind()])
    return {"return_confidence": True}


def several_captions(pipe: Any, decoding: dict[str, Any], count: int) -> dict[str, Any]:
    """What asks `pipe` for up to `count` captions. The beam is widened, unless `decoding` sets it or samples."""
    if decoding.get("do_sample"):
        return {"num_return_sequences": count}
    beams = decoding.get("num_beams") or max(count, pipe.predictor.decoding()["num_beams"])
    return {"num_beams": beams, "num_return_sequences": min(count, beams)}
