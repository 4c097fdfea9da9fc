"""Peak memory of LoRA training on frozen weights of each precision. Prints JSON.

    python benchmarks/lora_memory.py DATA [--model HuggingFaceTB/SmolVLM-256M-Instruct]

Each precision trains for two steps in a process of its own, from an empty cache.
"""

import argparse
import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path

from loading import in_new_process, peak_megabytes


def measure(model: str, precision: str, data: Path) -> dict[str, float]:
    import torch

    from dataset_scripts import load_captions
    from trainers import CaptionTrainer, CaptionTrainingArguments, StockCaptioner

    with tempfile.TemporaryDirectory() as folder:
        os.environ["CAPTIONER_CACHE"] = folder
        rows, imports = load_captions(data)["train"].select(range(1)), peak_megabytes()
        one_tile = {"do_image_splitting": False, "size": {"longest_edge": 512}}
        captioner = StockCaptioner(model, lora_rank=8, frozen_weights=precision, image_processor=one_tile)
        args = CaptionTrainingArguments(folder, max_steps=2, per_device_train_batch_size=1, save_strategy="no")
        start = time.perf_counter()
        CaptionTrainer(captioner, args, train_dataset=rows).train()
    figures = {"weights_mib": captioner.model.get_memory_footprint() / 2**20, "seconds": time.perf_counter() - start}
    figures |= {"imports_mib": imports, "peak_mib": peak_megabytes()}
    if torch.cuda.is_available():
        figures["peak_device_mib"] = torch.cuda.max_memory_allocated() / 2**20
    return {name: round(value) for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    args = parser.parse_args()
    for precision in ("float32", "bfloat16", "4bit"):
        print(json.dumps({precision: in_new_process(partial(measure, args.model, precision), args.data)}), flush=True)


if __name__ == "__main__":
    main()
