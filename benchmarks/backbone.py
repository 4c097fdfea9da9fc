"""What cheaper features cost the bundled model: bfloat16, and JPEG decoded at a reduced size.

    python benchmarks/backbone.py DATA

It captions the validation split in each way, and prints JSON. For the JPEG trial, each photo is first scaled up to 12
megapixels.
"""

import io
import json
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from PIL import Image

from caption_common.messages import quiet_transformers
from caption_metrics import score
from captioner.predictions.pipelines import pipeline
from dataset_scripts import load_captions

LARGE = (4000, 3000)


def as_large_jpeg(file: str) -> bytes:
    Image.open(file).convert("RGB").resize(LARGE, Image.Resampling.BILINEAR).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def main(data: str) -> None:
    rows, pipe, plain = load_captions(data)["validation"], pipeline(), []
    files = rows["file"][:]

    def trial(name: str, inputs: Iterable[Any], caption: Callable[[Any], Any] = pipe) -> None:
        start = time.process_time()
        captions = [caption(given)[0]["generated_text"] for given in inputs]
        rate = len(captions) / (time.process_time() - start)
        plain[:] = plain or captions
        change = score(captions, rows["captions"][:], "cider_d", baseline=plain)["comparison"]["cider_d"]
        print(json.dumps({name: {"per_second": rate, **change}}), flush=True)

    trial("as_it_is", files)
    if any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name):  # Emulated, it crawls.
        trial("bfloat16", files, pipeline(dtype="bfloat16"))

    large = list(map(as_large_jpeg, files))
    plain.clear()
    trial("large_decoded_whole", large, lambda content: pipe(Image.open(io.BytesIO(content)).convert("RGB")))
    trial("large_decoded_reduced", large)


if __name__ == "__main__":
    with quiet_transformers():
        main(sys.argv[1])
