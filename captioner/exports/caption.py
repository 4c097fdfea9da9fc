"""Captions pictures and clips. It needs onnxruntime, numpy and Pillow; also av for clips, and pillow-heif for HEIC.

python caption.py [--confidence] FILE...    prints each file's name, a tab and its caption, also for a folder

from caption import Captioner
print(Captioner()("photo.jpg"))    also takes bytes, a binary file or a PIL image

A model that reads facts also needs tokenizers. Give it `--context NAME=TEXT` for each, or in Python a dict.
"""

import argparse
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image

from modeling_captioning.media import MEDIA_SUFFIXES, read_frames

FORMAT_VERSION = 4


class Captioner:
    """Several threads may call one captioner at once."""

    def __init__(self, folder: str | os.PathLike = Path(__file__).parent, threads: int | None = None) -> None:
        self.settings = json.loads(Path(folder, "export.json").read_bytes())
        if self.settings["format_version"] != FORMAT_VERSION:
            raise ValueError(f"{folder} is of another format. Use the caption.py that came with it.")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads or cores(), 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.graphs = {
            name: onnxruntime.InferenceSession(Path(folder, f"{name}.onnx"), options, ["CPUExecutionProvider"])
            for name in self.settings["graphs"]
        }
        self.context_columns = self.settings.get("context_columns")
        if self.context_columns:
            from tokenizers import Tokenizer

            self._tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
            self._tokenizer.encode_special_tokens = True

    def __call__(self, source: Any, context: dict[str, Any] | None = None) -> str:
        return self.describe(self.encode(source), context)[0]

    def with_confidence(self, source: Any, context: dict[str, Any] | None = None) -> tuple[str, float]:
        """`settings["confidence_kind"]` says whether the number is a probability, or only a ranking."""
        if not self.settings["confidence_kind"]:
            raise ValueError("this model was exported untrained, and has no confidence")
        text, found = self.describe(self.encode(source), context, with_confidence=True)
        return text, float(found["confidence"])

    def pixels(self, source: Any) -> np.ndarray:
        """(frames, 3, height, width). A picture has one frame."""
        settings, size = self.settings, self.settings["image_size"]

        def resized(frame: Image.Image) -> Image.Image:
            width = height = size
            if settings["resize"] == "longest_side":
                width, height = (max(min(32, size), round(side * size / max(frame.size))) for side in frame.size)
            return frame.resize((width, height), Image.Resampling.BICUBIC)

        source = Path(source) if isinstance(source, str) else source  # Text is never taken for a URL.
        frames = read_frames(source, settings["num_frames"], resized, least_side=2 * size)
        mean, deviation = (np.array(settings[name], np.float32) for name in ("image_mean", "image_std"))
        return ((np.array(frames, np.float32) / 255 - mean) / deviation).transpose(0, 3, 1, 2)

    def encode(self, source: Any) -> np.ndarray:
        """The mean feature of the frames. Where the model sees motion, what tells of that follows."""

        def features_of(frame: np.ndarray) -> np.ndarray:
            return self.graphs["encoder"].run(None, {"pixels": frame[None]})[0]

        pixels = self.pixels(source)
        if self.settings["reads_middle_frame"]:
            return self._with_word_feature(features_of(pixels[len(pixels) // 2]), pixels)
        frames = np.array(list(map(features_of, pixels)))
        mean, half = frames.mean(0), len(frames) // 2
        if not (half and "motion" in self.graphs):
            return np.pad(mean, [(0, 0)] * (mean.ndim - 1) + [(0, self.settings["channels"] - mean.shape[-1])])
        close_up, flow = self.graphs["motion"].run(None, {"frames": pixels[None]})
        trend = frames[-half:].mean(0) - frames[:half].mean(0)
        return np.concatenate([mean, features_of(close_up[0]) - mean, trend, flow], 1)

    def _with_word_feature(self, tokens: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """The likely words come from all frames. Their feature is dealt out over the tokens, (1, tokens, channels)."""
        if "words" not in self.graphs:
            return tokens
        pooled = np.mean([self.graphs["words"].run(None, {"pixels": frame[None]})[0][0] for frame in pixels], 0)
        dealt_out = np.pad(pooled, (0, -len(pooled) % tokens.shape[1])).reshape(1, tokens.shape[1], -1)
        return np.concatenate([tokens, dealt_out], 2)

    def describe(
        self, features: np.ndarray, context: dict[str, Any] | None = None, with_confidence: bool = False
    ) -> tuple[str, dict[str, np.ndarray]]:
        """The caption, and all that the decoder gave."""
        decoder, inputs = self.graphs["decoder"], {"features": features, "with_confidence": np.array(with_confidence)}

        def run(**more: Any) -> tuple[str, dict[str, np.ndarray]]:
            outputs = decoder.run(None, inputs | {name: np.array(value, np.int64) for name, value in more.items()})
            found = {output.name: value for output, value in zip(decoder.get_outputs(), outputs, strict=True)}
            return self.spell(found["tokens"].tolist()), found

        if not (columns := self.context_columns):
            if context:
                raise ValueError("this model reads no facts; leave them out")
            return run()
        from modeling_captioning.words import (
            best_without_blank,
            context_text,
            has_blank_slot,
            known_facts,
            with_slots_filled,
        )

        facts = known_facts(columns, context)
        ids = [
            [*self._tokenizer.encode(context_text(facts), add_special_tokens=False).ids, self.settings["line_break"]]
        ]
        text, found = run(context_ids=ids, rank=[-1])
        if has_blank_slot(text, columns, facts):
            wide = run(context_ids=ids, rank=[0])[1]
            others = [self.spell(beam[beam >= 0].tolist()) for beam in wide["beams"]]
            if (rank := best_without_blank(others, wide["beam_scores"].tolist(), columns, facts)) is not None:
                text, found = run(context_ids=ids, rank=[rank]) if with_confidence else (others[rank], wide)
        return with_slots_filled(text, columns, facts), found

    def spell(self, tokens: list[int]) -> str:
        settings = self.settings
        words = [word for token in tokens if (word := settings["vocabulary"][token])]
        if settings["is_bytes"]:
            text = bytes.fromhex("".join(words)).decode(errors="replace").removeprefix(" ")
            return text + settings["ending"] if text and text[-1] not in ".!?。！？" else text
        style, text, begins_sentence = settings["style"], "", True
        for word, following in zip(words, [*words[1:], None], strict=False):
            is_joined = following == "'s" or (word in settings["unspaced"] and following in settings["unspaced"])
            gap = style["marks"].get(f"{word} {following}", style["marks"].get(word)) or ("" if is_joined else " ")
            text += style["spellings"].get(word, [word, word])[begins_sentence] + (
                gap if following else style["ending"]
            )
            begins_sentence = bool(re.search("[.!?]", gap))
        return text


def cores() -> int:
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(asked) if re.fullmatch(r"[1-9]\d*", asked := os.environ.get("OMP_NUM_THREADS", "")) else available


def printable(text: str) -> str:
    escaped = re.sub("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]", lambda found: ascii(found[0])[1:-1], text)
    return escaped.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)


def files_in(path: str) -> list[str]:
    inside = Path(path).rglob("[!.]*") if path and os.path.isdir(path) else ()  # noqa: PTH112 (raises for no name)
    return sorted(str(file) for file in inside if file.suffix.lower() in MEDIA_SUFFIXES) or [path]


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+", metavar="FILE")
    parser.add_argument("--confidence", action="store_true")
    parser.add_argument("--context", action="append", default=[], metavar="NAME=TEXT")
    args = parser.parse_intermixed_args(words)
    context = dict(fact.partition("=")[::2] for fact in args.context)
    files, status = [file for path in args.paths for file in files_in(path)], 0
    workers = min(cores(), len(files))  # A picture for each core is quicker than all cores on each picture.
    try:
        captioner = Captioner(threads=cores() // workers)
    except Exception as error:
        print(f"The export cannot be loaded: {error}. Copy its whole folder again.", file=sys.stderr)
        return 2

    def cells_of(file: str) -> list[str]:
        if not args.confidence:
            return [captioner(file, context)]
        text, confidence = captioner.with_confidence(file, context)
        return [text, f"{confidence:.4f}"]

    with ThreadPoolExecutor(workers) as pool:
        for start in range(0, len(files), size := 16 * workers):
            for file, result in [(file, pool.submit(cells_of, file)) for file in files[start : start + size]]:
                if fault := result.exception():
                    print(printable(f"{file}: {getattr(fault, 'reason', fault)}"), file=sys.stderr)
                    status = 2
                else:
                    print(*map(printable, [file, *result.result()]), sep="\t", flush=True)
    return status


if __name__ == "__main__":
    with suppress(BrokenPipeError):
        sys.exit(main(sys.argv[1:]))
