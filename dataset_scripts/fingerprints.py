"""Tells which inputs are the same picture or clip, though resized or encoded again, and which a model has met.

A perceptual hash finds pictures that look alike. It cannot tell product shots apart that differ only in their label,
so two checksums then decide. Each byte of a checksum adds and subtracts a few scattered pixels of a thumbnail, modulo
256. Encoding moves all of those bytes a little, and another label moves a few of them far. A model folder holds
fingerprints, so it matters that they are too few sums to draw the picture from.

A resized or re-encoded copy is the same picture. A perceptual hash finds pictures that look alike, and checksums of
their colours and fine detail tell a copy from a product shot with another label. A clip is compared by four frames.
Cropped, rotated or retouched pictures and recut clips are not noticed, so put those in one group with `--group-column`.
Copies stay in one fold. A copy of a training picture is left out of validation and of scores, and a copy of a captioned
picture is never model-labelled.

A model keeps the fingerprints of all that it has learnt from or validated on, also before an `--init`. They hold no
name, and too little to draw a picture from. For a model with no such list, copies of the data's training split are left
out.
"""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, Self

import numpy as np
import safetensors.numpy
import xxhash
from PIL import Image
from safetensors import SafetensorError

from caption_common.progress import progress_bar
from dataset_scripts.cache import Memory, file_digests
from dataset_scripts.schema import is_locator, parse_locator

# Stored in model folders: a change to it, or to how it is computed, needs a new version of their formats.
FINGERPRINT = np.dtype(
    [("digest", "V16"), ("hash", "<u8"), ("size", "<u4", 2), ("colours", "u1", 48), ("details", "u1", 256)]
)
_CACHE_VERSION = "3"
_THUMBNAIL_SIDE = 64
_COLOUR_SIDE = 8
_DECODED_SIDE = 1024  # A JPEG that is decoded smaller than this shifts by enough to look like another label.
_CLIP_FRAMES = 4

# benchmarks/copies.py measures what these limits miss, and what they confuse.
_MOST_HASH_BITS = 16
_MOST_COLOUR_CHANGE = 12
# The median change of a detail is noise. Its limit rises as pictures get smaller, and doubles if one was resized.
_NOISE_FLOOR = 3
_NOISE_TIMES_SIDE = 1200
# The largest change may be this many times the median one, plus a slack.
_NOISE_RANGE = 6
# By whether a picture is tiny, so that its thumbnail shows how it was encoded, and then whether it was resized.
_SLACK = np.array([[7, 14], [48, 128]])
_TINY_SIDE = 96

SEEN_VERSION = 1


def fingerprints_of(files: Sequence[str]) -> np.ndarray:
    """A `FINGERPRINT` for each picture, clip or entry of stored features."""
    prints = np.zeros(len(files), FINGERPRINT)
    if any(map(is_locator, files)):
        prints["digest"] = _entry_digests(files)
        return prints
    digests = file_digests(files)
    with Memory("fingerprints") as memory:
        known = {digest: memory.recall(digest, _CACHE_VERSION) for digest in digests}
        missing = {digest: file for digest, file in zip(digests, files, strict=True) if not known[digest]}
        pool = ThreadPoolExecutor(min(4, os.cpu_count() or 1))
        try:
            results = zip(missing, pool.map(_fingerprint, missing.values(), missing), strict=True)
            for digest, found in progress_bar(
                results, "Looking for copies", len(missing), leave=False, delay=2, disable=None
            ):
                known[digest] = found.tobytes().hex()
                memory.remember(digest, _CACHE_VERSION, found.tobytes().hex())
        finally:
            pool.shutdown(cancel_futures=True)
    return np.frombuffer(b"".join(bytes.fromhex(known[digest] or "") for digest in digests), FINGERPRINT)


def prints_of(*splits: Any) -> np.ndarray:
    return fingerprints_of([file for rows in splits if rows for file in rows["file"][:]])


def _entry_digests(files: Sequence[str]) -> list[bytes]:
    """Equal features need not come from one picture, so the id counts too."""
    from dataset_scripts.stored_features import feature_digests  # This imports torch.

    pairs = zip(files, feature_digests(list(files)), strict=True)
    return [xxhash.xxh3_128_digest(ascii((parse_locator(file).id, digest)).encode()) for file, digest in pairs]


def _fingerprint(file: str, digest: str) -> np.ndarray:
    import imagehash

    thumbnail, size = _thumbnail(file)
    colours = thumbnail.resize((_COLOUR_SIDE, _COLOUR_SIDE), Image.Resampling.BILINEAR)
    parts = (
        bytes.fromhex(digest),
        int(str(imagehash.phash(thumbnail)), 16),
        size,
        # In thirds, or opposite colours would wrap round to one sum. The signs do not cancel, so brightness counts.
        _checksum(np.asarray(colours) // 3, signs=[1, 1, 1, -1]),
        _checksum(np.asarray(thumbnail.convert("L")), signs=[1, -1] * 8),
    )
    return np.array(parts, FINGERPRINT)


def _thumbnail(file: str) -> tuple[Image.Image, tuple[int, int]]:
    """Also the size that it was scaled from. A clip's frames lie in order, so its reversal is another clip."""
    from modeling_captioning.media import read_frames  # This imports torch.

    square, sizes = (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), []

    def shrink(frame: Image.Image) -> Image.Image:
        sizes.append(frame.size)
        return frame.resize(square, Image.Resampling.BILINEAR)

    frames = read_frames(file, _CLIP_FRAMES, shrink, _DECODED_SIDE)
    if len(frames) == 1:
        return frames[0], sizes[0]
    pixels = [np.asarray(frame) for frame in frames]
    sheet = np.vstack([np.hstack(pixels[:2]), np.hstack(pixels[2:])])
    return Image.fromarray(sheet).resize(square, Image.Resampling.BILINEAR), sizes[0]


def _checksum(pixels: np.ndarray, signs: list[int]) -> np.ndarray:
    order = np.random.RandomState(0).permutation(pixels.size)  # NumPy promises that this generator never changes.
    return pixels.ravel()[order].reshape(-1, len(signs)) @ np.array(signs) % 256


def copies_in(prints: np.ndarray, others: np.ndarray) -> Iterator[np.ndarray]:
    """For each of `prints`, the places in `others` that hold the same picture."""
    places: dict[bytes, list[int]] = {}
    for place, digest in enumerate(others["digest"].tolist()):
        places.setdefault(digest, []).append(place)
    hashes, has_pixels = np.ascontiguousarray(others["hash"]), others["size"].any(1)
    for one in prints:
        # The same bytes are the same picture, even if the release that stored its fingerprint drew it otherwise.
        same_bytes = np.array(places.get(one["digest"].tobytes(), []), int)
        if not one["size"].any():
            yield same_bytes
            continue
        alike = np.flatnonzero((np.bitwise_count(hashes ^ one["hash"]) <= _MOST_HASH_BITS) & has_pixels)
        alike = alike[_change(others["colours"][alike], one["colours"]).max(1) <= _MOST_COLOUR_CHANGE]
        yield np.union1d(same_bytes, alike[_have_same_details(one, others[alike])])


def _have_same_details(one: np.void, others: np.ndarray) -> np.ndarray:
    change = _change(others["details"], one["details"])
    noise = np.partition(change, change.shape[1] // 2, axis=1)[:, change.shape[1] // 2]
    side = np.minimum(others["size"].min(1), one["size"].min())
    is_resized = (others["size"] != one["size"]).any(1).astype(int)
    most_noise = (_NOISE_FLOOR + _NOISE_TIMES_SIDE / side) * (1 + is_resized)
    slack = _SLACK[(side < _TINY_SIDE).astype(int), is_resized]
    return (noise <= most_noise) & (change.max(1) <= _NOISE_RANGE * noise + slack)


def _change(checksums: np.ndarray, checksum: np.ndarray) -> np.ndarray:
    return np.abs((checksums - checksum).view(np.int8).astype(np.int16))


def has_copy_in(prints: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each of `prints`, whether `others` holds the same picture."""
    return np.array([len(places) > 0 for places in copies_in(prints, others)], bool)


def picture_numbers(prints: np.ndarray) -> list[int]:
    """A number for each input, which its copies share, and theirs in turn."""
    matches = enumerate(copies_in(prints, prints))
    return joined(len(prints), ((row, place) for row, places in matches for place in _closest(prints, row, places)))


def _closest(prints: np.ndarray, row: int, places: np.ndarray) -> list[int]:
    """Those of the row's own size, and the best of each other size: a blurred copy may match its neighbours too."""
    if len(places) <= 2:
        return places.tolist()
    places = places[np.argsort(_change(prints["details"][places], prints["details"][row]).max(1), kind="stable")]
    is_kept = (prints["size"][places] == prints["size"][row]).all(1)
    is_kept[np.unique(prints["size"][places], axis=0, return_index=True)[1]] = True
    return places[is_kept].tolist()


def joined(count: int, pairs: Iterator[tuple[int, int]]) -> list[int]:
    """For each of `count` rows, the first row that a chain of pairs links it to."""
    from scipy.sparse import coo_array, csgraph

    ends = np.array(list(pairs), int).reshape(-1, 2).T
    _, labels = csgraph.connected_components(coo_array((np.ones(ends.shape[1]), ends), (count, count)), directed=False)
    return np.unique(labels, return_index=True)[1][labels].tolist()


class Use(IntEnum):
    """What an input was used for. Of several uses, the highest is kept."""

    VALIDATION = 0  # It only helped to choose the weights.
    INHERITED = 1  # Learnt by a start whose data the user does not have, or has given up.
    MODEL_LABELLED = 2
    CAPTIONED = 3


LEARNT = (Use.INHERITED, Use.MODEL_LABELLED, Use.CAPTIONED)


@dataclass(frozen=True)
class SeenInputs:
    """The list travels with the model, through all training."""

    prints: np.ndarray = field(default_factory=lambda: np.zeros(0, FINGERPRINT))
    uses: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))
    is_complete: bool = True  # Release 0.1 kept no list, so its models have learnt from more than this.

    def used_for(self, *uses: Use) -> np.ndarray:
        return self.prints[np.isin(self.uses, uses)]

    def has_learnt(self, rows: Any) -> np.ndarray:
        """For each row, whether the model has learnt from it or from a copy."""
        learnt = self.used_for(*LEARNT)
        return has_copy_in(prints_of(rows), learnt) if len(learnt) else np.zeros(len(rows), bool)

    def with_more(self, prints: np.ndarray, uses: np.ndarray | Use) -> Self:
        every_print = np.concatenate([self.prints, prints])
        every_use = np.concatenate([self.uses, np.broadcast_to(uses, len(prints))]).astype(np.uint8)
        highest_first = np.argsort(-every_use.astype(int), kind="stable")
        # In the order of the digests, which says nothing of the data's.
        kept = highest_first[np.unique(every_print["digest"][highest_first], return_index=True)[1]]
        return replace(self, prints=every_print[kept], uses=every_use[kept])

    def after_training(self, train: Any, has_stepped: bool = True) -> Self:
        """People's captions shape the vocabulary and the style even where the starting weights are kept."""
        uses = np.where(list(map(bool, train["captions"][:])), Use.CAPTIONED, Use.MODEL_LABELLED)
        is_learnt = (uses == Use.CAPTIONED) | has_stepped
        return self.with_more(prints_of(train)[is_learnt], uses[is_learnt])

    def as_inherited(self) -> Self:
        return replace(self, uses=np.minimum(self.uses, Use.INHERITED).astype(np.uint8))

    def to_bytes(self) -> bytes:
        parts = {
            "version": np.array([SEEN_VERSION]),
            "fingerprints": np.frombuffer(self.prints.tobytes(), np.uint8),
            "uses": self.uses,
            "is_complete": np.array([self.is_complete]),
        }
        return safetensors.numpy.save(parts)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        try:
            stored = safetensors.numpy.load(content)
            if stored["version"][0] <= SEEN_VERSION:
                prints = stored["fingerprints"].view(FINGERPRINT).reshape(stored["uses"].shape)
                return cls(prints, stored["uses"], bool(stored["is_complete"][0]))
        except (SafetensorError, LookupError, ValueError) as error:
            raise ValueError(f"The model's list of seen inputs is damaged ({error}). Copy the folder again.") from error
        raise ValueError("The model's list of seen inputs is from a newer version of captioner. Upgrade it.")
