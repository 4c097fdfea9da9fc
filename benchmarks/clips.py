"""Time and memory of reading media, and I3D's actions for real clips. Prints JSON. Needs Linux.

python benchmarks/clips.py reading
python benchmarks/clips.py bulk --model MODEL
python benchmarks/clips.py actions --backbone I3D --labels label_map.txt CLIP...
"""

import argparse
import json
import multiprocessing
import re
import resource
import shutil
import struct
import tempfile
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image

from caption_cli.main import main as captioner
from modeling_captioning.media import MediaError, check_media, read_frames
from modeling_captioning.modeling_i3d import I3DModel

HEADROOM = 512 * 2**20


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text(encoding="ascii"))[0])


def measured(job: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    before, start = memory("VmRSS"), time.process_time()
    result = job(*arguments)
    extra = (memory("VmHWM") - before) / 2**20
    return {"cpu_seconds": round(time.process_time() - start, 3), "extra_mib": round(extra, 1), **(result or {})}


def apart(job: Callable[..., Any], *arguments: Any) -> Any:
    """A process for each job, so that none inherits another's peak or freed memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(job, *arguments).result()


def write_clip(path: Path, frames: int, width: int, height: int) -> None:
    is_gif = path.suffix == ".gif"
    blocks = np.random.default_rng(0).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    scene = blocks.repeat(8, axis=0).repeat(8, axis=1)
    with av.open(str(path), "w") as container:
        options = {} if is_gif else {"preset": "ultrafast", "g": "50"}
        track = container.add_stream("gif" if is_gif else "libx264", 25, options, width=width, height=height)
        track.pix_fmt = "rgb8" if is_gif else "yuv420p"
        for number in range(frames):
            container.mux(track.encode(av.VideoFrame.from_ndarray(np.roll(scene, number, axis=1), format="rgb24")))
        container.mux(track.encode(None))


def sample(path: Path) -> None:
    read_frames(path, 8, lambda frame: frame.resize((224, 224)))


def refuse(path: Path) -> dict[str, str]:
    resource.setrlimit(resource.RLIMIT_AS, (memory("VmSize") + HEADROOM,) * 2)
    try:
        sample(path)
    except MediaError as error:
        return {"reason": error.reason}
    raise AssertionError(f"{path} was read")


def write_oversized(folder: Path) -> None:
    Image.new("L", (1, 1)).save(folder / "pixels.png")
    png = bytearray((folder / "pixels.png").read_bytes())
    png[16:24] = struct.pack(">II", 60_000, 60_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (folder / "pixels.png").write_bytes(png)
    dot = b",\0\0\0\0\1\0\1\0\0\2\2D\1\0"
    for name, side, frames in (("pixels", 65_535, 2), ("frames", 1, 1_000_000), ("total", 6_000, 2_000)):
        (folder / f"{name}.gif").write_bytes(struct.pack("<6sHHB8x", b"GIF89a", side, side, 0x80) + dot * frames + b";")
    write_clip(folder / "pixels.mp4", 1, 8_000, 8_000)


def reading(folder: Path) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for suffix, width, height in (("gif", 480, 360), ("mp4", 640, 360)):
        for frames in (20, 2_000):
            path = folder / f"{frames}.{suffix}"
            apart(write_clip, path, frames, width, height)
            results[path.name] = {"read": apart(measured, sample, path), "check": apart(measured, check_media, path)}
            path.unlink()
    apart(write_oversized, folder)
    return results | {"refused": {path.name: apart(measured, refuse, path) for path in sorted(folder.iterdir())}}


def caption_folder(model: str, folder: Path) -> dict[str, int]:
    output = folder / "captions.jsonl"
    captioner(["caption", "--model", model, "--device", "cpu", "--output", str(output), str(folder)])
    return {"captions": output.read_bytes().count(b"\n")}


def bulk(folder: Path, model: str) -> dict[str, Any]:
    results = {}
    Image.linear_gradient("L").convert("RGB").save(folder / "photo.jpg")
    for count in (1_000, 10_000):
        (folder / str(count)).mkdir()
        for number in range(count):
            shutil.copy(folder / "photo.jpg", folder / str(count) / f"{number}.jpg")
        results[str(count)] = apart(measured, caption_folder, model, folder / str(count))
    return results


@torch.no_grad()
def actions(backbone: str, labels: Path, clips: list[Path]) -> dict[str, Any]:
    model, names = I3DModel.from_pretrained(backbone), labels.read_text(encoding="utf-8").splitlines()

    def shrink(frame: Image.Image) -> Image.Image:
        return frame.resize((round(frame.width * 224 / max(frame.size)), round(frame.height * 224 / max(frame.size))))

    results = {}
    for clip in clips:
        pixels = torch.from_numpy(np.array(read_frames(clip, model.config.num_frames, shrink))).permute(0, 3, 1, 2)
        start = time.process_time()
        top = model(pixels[None] / 127.5 - 1).logits[0].softmax(0).topk(3)
        ranked = {names[index]: round(float(share), 2) for share, index in zip(*top, strict=True)}
        results[clip.name] = {"actions": ranked, "cpu_seconds": round(time.process_time() - start, 2)}
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    jobs = parser.add_subparsers(dest="job", required=True)
    jobs.add_parser("reading")
    jobs.add_parser("bulk").add_argument("--model", required=True)
    recognise = jobs.add_parser("actions")
    recognise.add_argument("--backbone", required=True)
    recognise.add_argument("--labels", type=Path, required=True, help="the Kinetics-400 class names, one a line")
    recognise.add_argument("clips", type=Path, nargs="+")
    options = vars(parser.parse_args())
    job = options.pop("job")
    with tempfile.TemporaryDirectory() as scratch:
        runs: dict[str, Callable[..., Any]] = {"reading": reading, "bulk": bulk}
        print(json.dumps(runs[job](Path(scratch), **options) if job in runs else actions(**options), indent=1))
