"""The flags that name a model and say how it decodes."""

import argparse
from typing import Any

from caption_cli.train_flags import mapping

_DECODING = (
    "num_beams",
    "length_penalty",
    "consensus_samples",
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "max_new_tokens",
    "no_repeat_ngram_size",
)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model").add_argument
    add("--model", metavar="MODEL", help="a model folder or a Hub id (default: the bundled model)")
    add("--prompt", metavar="TEXT", help="for a model of transformers (default: the one that it was trained with)")
    add("--image-processor", type=mapping, metavar="YAML", help="for a model of transformers: settings to change")
    add("--revision", metavar="NAME", help="the branch, tag or commit of a Hub id")
    add("--device", metavar="NAME", help="such as cpu, cuda or cuda:1 (default: the best there is)")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: as saved")
    add("--batch-size", type=int, default=32, metavar="N", help="files captioned at once (default: %(default)s)")

    add = parser.add_argument_group("decoding", "The defaults are saved with the model.").add_argument
    add("--num-beams", type=int, metavar="N", help="1 decodes greedily")
    add("--length-penalty", type=float, metavar="X", help="the higher, the longer the captions of beam search")
    add("--consensus-samples", type=int, metavar="N", help="pick the beam most like N samples; 0 picks the likeliest")
    add("--do-sample", action="store_true", default=None, help="sample a caption")
    add("--temperature", type=float, metavar="X", help="for sampling")
    add("--top-k", type=int, metavar="N", help="for sampling")
    add("--top-p", type=float, metavar="X", help="for sampling")
    add("--seed", type=int, default=0, metavar="N", help="for sampling (default: %(default)s)")
    add("--max-new-tokens", type=int, metavar="N", help="the longest caption, with its end token")
    add("--no-repeat-ngram-size", type=int, metavar="N", help="forbid any N tokens to occur twice")


def generation_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: value for name in _DECODING if (value := getattr(args, name)) is not None}
    if not args.do_sample and options.keys() & {"temperature", "top_k", "top_p"}:
        raise ValueError("--temperature, --top-k and --top-p shape sampling. Add --do-sample, or leave them out.")
    return options


def load_pipeline(args: argparse.Namespace) -> Any:
    if args.batch_size < 1:
        raise ValueError(f"--batch-size is {args.batch_size}, but it must be 1 or more.")
    import torch

    from modeling_captioning.loading import is_stock, pipeline

    quiet_transformers()
    if args.device is not None:
        try:
            torch.empty(0, device=args.device)
        except (AssertionError, ImportError, RuntimeError) as error:
            raise ValueError(f"Cannot use --device {args.device}: {str(error).splitlines()[0]}. Try cpu.") from error
    loaded: Any
    if args.model and is_stock(args.model, revision=args.revision):
        from caption_cli.stock_pipeline import StockPipeline

        loaded = StockPipeline(args)
    elif args.prompt is not None or args.image_processor:
        raise ValueError("This package's own models take no prompt and no --image-processor. Leave it out.")
    else:
        loaded = pipeline(args.model, revision=args.revision, device=args.device, dtype=args.dtype)
    torch.manual_seed(args.seed)
    return loaded


def quiet_transformers() -> None:
    """Hides the bars for loading and saving weights, which take no time, and keeps those for downloads."""
    from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    if not are_progress_bars_disabled():
        disable_progress_bar()
        enable_progress_bars()
