"""How fast we train, decode, score and compute features. Prints JSON.

    python benchmarks/speed.py CAPTIONS.json PICTURES --work-dir FOLDER [--device cuda] [--only NAME ...]

CAPTIONS.json maps ids to lists of captions, and PICTURES is a folder of JPEG files. Times are medians. `limit_ms` is
what the matrix products alone would take at this machine's best rate.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoImageProcessor, AutoModel
from workloads import StepTimer, Workload, now

from caption_common.messages import quiet_transformers
from dataset_scripts.feature_cache import cached_features
from modeling_captioning import CaptioningProcessor, LstmCaptionerForConditionalGeneration
from modeling_captioning.layers import linear

# Model, objective, inputs in a batch, and captions or samples for each.
STEPS = {
    "lstm_xe_10x5": ("lstm", "xe", 10, 5),
    "lstm_scst_10x5": ("lstm", "scst", 10, 5),
    "lstm_scst_64x1": ("lstm", "scst", 64, 1),
    "lstm_gpc_64x1": ("lstm", "gpc", 64, 1),
    "mlaic_xe_10x5": ("mlaic", "xe", 10, 5),
    "mlaic_scst_10x5": ("mlaic", "scst", 10, 5),
    "transformer_xe_10x5": ("transformer", "xe", 10, 5),
    "transformer_scst_10x5": ("transformer", "scst", 10, 5),
}
INPUTS, UNTIMED, BEAM_BATCH, PICTURES, BACKBONE = 1200, 3, 50, 128, "microsoft/resnet-50"

Figures = dict[str, Any]


def training_step(work: Workload, name: str, repeats: int, between: Callable[[], object] = lambda: None) -> Figures:
    kind, objective, batch, captions = STEPS[name]
    rows, timer = work.dataset(INPUTS, kind), StepTimer(between)
    arguments = {"captions_per_example" if objective == "xe" else "num_samples": captions}
    trainer = work.trainer(objective, work.model(kind), rows, batch, UNTIMED + repeats, **arguments)
    trainer.add_callback(timer)
    trainer.train()
    example = trainer._prepare_inputs(next(iter(trainer.get_train_dataloader())))
    figures = against_limit(
        timer.seconds[UNTIMED:], lambda: trainer.compute_loss(trainer.model, example).backward(), work.device
    )
    return figures | {key: value for key, value in trainer.state.log_history[0].items() if key == "mean_length"}


def beam_search(work: Workload, repeats: int, between: Callable[[], object] = lambda: None) -> Figures:
    model = work.model("lstm").to(work.device)
    features = torch.rand(BEAM_BATCH, model.config.feature_size, generator=torch.Generator().manual_seed(0))
    search = partial(model.generate, features=features.to(work.device), num_beams=5, length_penalty=0.0)
    length = (search() > model.config.eos_token_id).sum(1).float().mean().item()
    seconds = [(_seconds(search), between())[0] for _ in range(repeats)]
    return against_limit(seconds, search, work.device) | {"mean_length": length}


def features(pictures: Path, device: str, repeats: int) -> Figures:
    """Ours, from an empty cache, in turn with the loop that the documentation of transformers suggests."""
    files = sorted(map(str, pictures.glob("*.jpg")))[:PICTURES]
    processor = CaptioningProcessor.from_backbone(BACKBONE, ["a caption"])
    model = LstmCaptionerForConditionalGeneration.from_backbone(BACKBONE, processor).to(device)
    plain_processor, plain_model = (
        AutoImageProcessor.from_pretrained(BACKBONE),
        AutoModel.from_pretrained(BACKBONE).to(device),
    )

    def ours() -> None:
        with tempfile.TemporaryDirectory() as cache, patch.dict("os.environ", CAPTIONER_CACHE=cache):
            cached_features(files, model, processor)

    @torch.inference_mode()
    def plain() -> None:
        for start in range(0, len(files), 32):
            batch = [Image.open(file).convert("RGB") for file in files[start : start + 32]]
            plain_model(**plain_processor(images=batch, return_tensors="pt").to(device)).pooler_output.cpu()

    times = zip(*((_seconds(ours), _seconds(plain)) for _ in range(repeats)), strict=True)
    names = ("files_per_second", "plain_loop_files_per_second")
    return {name: len(files) / statistics.median(seconds) for name, seconds in zip(names, times, strict=True)}


def against_limit(seconds: list[float], work: Callable[[], object], device: str) -> Figures:
    # The counter knows only torch's plain products.
    with patch("modeling_captioning.layers.is_usable", lambda: False), FlopCounterMode(display=False) as counter:
        work()
    left, right = torch.rand(2, 2048, 2048, device=device)
    best_rate = 2 * 2048**3 / min(_seconds(lambda: linear(left, right)) for _ in range(5))
    return {"ms": 1000 * statistics.median(seconds), "limit_ms": 1000 * counter.get_total_flops() / best_rate}


def _seconds(work: Callable[[], object]) -> float:
    start = now()
    work()
    return now() - start


def _python(*words: object) -> str:
    return subprocess.run([sys.executable, *map(str, words)], check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("captions", type=Path)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("--work-dir", type=Path, required=True, help="keeps the trained models for the next run")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--only", nargs="+", choices=[*STEPS, "beam_5", "features", "scoring", "help"])
    args = parser.parse_args()
    work = Workload(args.captions, args.work_dir, args.device)
    measures: dict[str, Callable[[], Figures]] = {
        **{name: partial(training_step, work, name, args.repeats) for name in STEPS},
        "beam_5": partial(beam_search, work, args.repeats),
        "features": partial(features, args.pictures, args.device, 3),
        "scoring": lambda: json.loads(_python(Path(__file__).with_name("scoring.py"), args.captions)),
        "help": lambda: {
            "seconds": statistics.median(_seconds(lambda: _python("-m", "caption_cli", "--help")) for _ in range(5))
        },
    }
    setting = {"device": args.device, "threads": torch.get_num_threads(), "torch": torch.__version__}
    with quiet_transformers():
        print(json.dumps(setting | {name: measures[name]() for name in args.only or measures}, indent=2))


if __name__ == "__main__":
    main()
