"""The options that name a model and say how it decodes, and the pipeline that they give."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from caption_common.options import option, options_of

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
    model: str | None = _model(None, "a model folder or a Hub id (default: the bundled model)", "MODEL")
    prompt: str | None = _model(None, "for a model of transformers (default: the one that it was trained with)", "TEXT")
    image_processor: dict[str, Any] | None = _model(None, "for a model of transformers: settings to change", "YAML")
    revision: str | None = _model(None, "the branch, tag or commit of a Hub id", "NAME")
    device: str | None = _model(None, "such as cpu, cuda or cuda:1 (default: the best there is)", "NAME", read=str)
    dtype: Literal["float32", "bfloat16", "float16"] | None = _model(None, "default: as saved")
    batch_size: int = _model(32, "files captioned at once", "N", least=1)
    seed: int = _model(0, "for sampling", "N")


def load_pipeline(args: ModelOptions) -> Any:
    import torch

    from modeling_captioning.loading import is_stock, pipeline

    if args.device is not None:
        try:
            torch.empty(0, device=args.device)
        except (AssertionError, ImportError, RuntimeError) as error:
            raise ValueError(f"Cannot use --device {args.device}: {str(error).splitlines()[0]}. Try cpu.") from error
    if args.model == "bundled" and not Path(args.model).exists():
        args = replace(args, model=None)
    loaded: Any
    if args.model and is_stock(args.model, revision=args.revision):
        from captioner.predictions.stock_pipeline import StockPipeline

        stock = {name: getattr(args, name) for name in ("prompt", "image_processor", "revision")}
        loaded = StockPipeline(args.model, args.device, dtype=args.dtype or "auto", **stock)
    elif args.prompt is not None or args.image_processor:
        raise ValueError("This package's own models take no prompt and no --image-processor. Leave it out.")
    else:
        loaded = pipeline(args.model, revision=args.revision, device=args.device, dtype=args.dtype)
    torch.manual_seed(args.seed)
    return loaded
