"""The models' part in a review: suggestions when asked, and in between, the order, doubts and the grid."""

import logging
import queue
import random
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from captioner.predictions.bulk import KeptFeatures
from captioner.predictions.pipelines import pipeline, several_captions
from captioner.web.review_answers import Answers
from captioner.web.review_training import Training
from modeling_captioning.media import MediaError
from trainers.image_match import matcher

logger = logging.getLogger(__name__)

POOL = 1000  # The order is chosen among this many. Ranking takes the cube of it.
# Of Flickr8k's test captions, 0.2% score less with their own photo, and 93% with another's.
LEAST_MATCH = 0.05
_SUGGESTIONS = 3
_FILES_AT_ONCE = 2
_FIRST_RANKING = 16
_GRID_BATCH = 4
_SECONDS_IDLE = 0.5


class Advisor:
    """One thread does all the model work, in pieces so short that a suggestion never waits long.

    It takes up each model that `training` finishes.
    """

    def __init__(self, answers: Answers, pipe: Any, decoding: dict[str, Any], training: Training | None = None) -> None:
        self._answers, self._training = answers, training
        self._use(pipe, decoding)
        self.model: str | None = None  # The name of the trained model in use.
        self._last_tried: Path | None = None
        shuffled = random.Random(0).sample(range(len(answers.items)), len(answers.items))
        self.order = sorted(shuffled, key=lambda index: answers.items[index].split != "train")
        self.doubtful: dict[int, list[str]] = {}
        self._to_check = [index for index, item in enumerate(answers.items) if item.captions or item.model_captions]
        self.progress = {"ranked": 0, "to_rank": 0, "checked": 0, "to_check": len(self._to_check)}
        self.is_captioning = False
        self.notices: list[str] = []
        self._asked: queue.LifoQueue[tuple[int, Future] | None] = queue.LifoQueue()  # The latest picture is on screen.
        self._thread = threading.Thread(target=self._work, daemon=True)

    def _use(self, pipe: Any, decoding: dict[str, Any]) -> None:
        self._pipe, self._decoding, self._kept = pipe, decoding, KeptFeatures(pipe.model)
        self._suggest = lru_cache(maxsize=256)(self._suggestions)
        self._rest: dict[int, dict[str, Any] | None] = {}  # None for a file that cannot be read.

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._asked.put(None)
        self._thread.join()

    def suggestions(self, index: int) -> Future:
        result: Future = Future()
        self._asked.put((index, result))
        return result

    def caption_the_rest(self) -> dict[int, dict[str, Any]]:
        """The best captions so far of inputs that have no answer. Asking sets the model to work on more."""
        self.is_captioning = bool(self._next_to_caption())
        return {index: found for index, found in self._rest.items() if found}

    def _work(self) -> None:
        ranking = self._guarded("Ordering", self._rank(self._pipe.model))
        chores = zip_longest(ranking, self._guarded("Checking captions", self._check()))
        is_idle = False
        while True:
            try:
                asked = self._asked.get(timeout=_SECONDS_IDLE if is_idle else 0)
            except queue.Empty:
                is_idle = not self._do_a_chore(chores)
                continue
            if asked is None:
                return
            index, result = asked
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(self._suggest(index))
                except Exception as error:  # The page shows it, and the review goes on.
                    result.set_exception(error)

    def _do_a_chore(self, chores: Iterator[Any]) -> bool:
        """False if there is none to do now."""
        folder = self._training and self._training.latest_model()
        if folder and folder != self._last_tried:
            self._last_tried = folder
            with self._noting(f"Loading {folder}"):
                self._use(pipeline(folder, device=self._pipe.device), {})
                self.model = folder.name
        if self.is_captioning:
            self._caption_more()
            return True
        if self._training and self._training.is_running:  # It needs the cores more.
            return False
        return next(chores, None) is not None

    def _guarded(self, name: str, chore: Iterator[None]) -> Iterator[None]:
        with self._noting(name):
            yield from chore

    @contextmanager
    def _noting(self, work: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Writing captions does not depend on it.
            if (notice := f"{work} has stopped: {error}") not in self.notices:
                self.notices.append(notice)
                logger.warning("%s", notice)

    def _suggestions(self, index: int) -> list[dict[str, Any]]:
        # The page shows no ranking, and its samples cost a slow model more than the suggestions do.
        calibration = self._pipe.model.calibration()
        has_probability = calibration is not None and calibration.kind == "probability"
        several = several_captions(self._pipe, self._decoding, _SUGGESTIONS)
        found = self._write({index: self._read(index)}, **several, return_confidence=has_probability)[index]
        return list({one["text"]: one for one in found if one["text"].strip()}.values())

    def _read(self, index: int) -> Any:
        item = self._answers.items[index]
        return self._pipe.preprocess({"file": item.file, "context": item.context})

    def _write(self, read: dict[int, Any], **options: Any) -> dict[int, list[dict[str, Any]]]:
        """Each input's captions, as the page takes them."""

        def for_page(caption: dict[str, Any]) -> dict[str, Any]:
            sureness = {name: caption.get(name) for name in ("confidence", "confidence_kind")}
            return {"text": caption["generated_text"], "model": self.model, **sureness}

        inputs = self._kept.added_to(list(read.values()), [self._answers.items[index].file for index in read])
        written = self._pipe(inputs, **self._decoding | options)
        return {index: list(map(for_page, captions)) for index, captions in zip(read, written, strict=True)}

    def _next_to_caption(self) -> list[int]:
        waiting = (
            index for index in self.order if index not in self._answers.entries and not self._answers.captions(index)
        )
        return [index for index in islice(waiting, POOL) if index not in self._rest][:_GRID_BATCH]

    def _caption_more(self) -> None:
        indices = self._next_to_caption()
        self.is_captioning = bool(indices)
        found, read = dict.fromkeys(indices), {}
        for index in indices:
            with suppress(MediaError, FileNotFoundError):
                read[index] = self._read(index)
        with self._noting("The grid"):
            written = self._write(read, return_confidence=self._pipe.model.ngram_frequencies() is not None)
            found |= {index: captions[0] for index, captions in written.items()}
        self._rest = self._rest | found  # A copy, since other threads are reading the old one.

    def _rank(self, model: Any) -> Iterator[None]:
        """The order is put right each time that the pictures seen have doubled."""
        kept = KeptFeatures(model)  # It stays with the first model, since two models' features do not compare.
        train = [index for index in self.order if self._answers.items[index].split == "train"]
        has_caption = {index: bool(self._answers.captions(index)) for index in train}
        bare = [index for index in train if not has_caption[index]][:POOL]
        known = [index for index in train if has_caption[index]][: POOL if bare else 0]
        pool = [index for pair in zip_longest(bare, known) for index in pair if index is not None]
        self.progress["to_rank"], next_ranking = len(pool), _FIRST_RANKING
        vectors: dict[int, Tensor] = {}
        for start in range(0, len(pool), _FILES_AT_ONCE):
            vectors |= self._readable(kept, pool[start : start + _FILES_AT_ONCE])
            seen = min(len(pool), start + _FILES_AT_ONCE)
            if seen >= min(next_ranking, len(pool)):
                self._reorder(vectors)
                next_ranking *= 2
            self.progress["ranked"] = seen
            yield

    def _readable(self, kept: KeptFeatures, indices: list[int]) -> dict[int, Tensor]:
        files = [self._answers.items[index].file for index in indices]
        with suppress(MediaError, FileNotFoundError):
            return dict(zip(indices, kept.vectors_of(files), strict=True))
        alone = [self._readable(kept, [index]) for index in indices] if len(indices) > 1 else []
        return {index: vector for part in alone for index, vector in part.items()}

    def _reorder(self, vectors: dict[int, Tensor]) -> None:
        is_captioned = torch.tensor([bool(self._answers.captions(index)) for index in vectors], dtype=torch.bool)
        bare = [index for index, captioned in zip(vectors, is_captioned, strict=True) if not captioned]
        if bare:
            stacked = torch.stack(list(vectors.values()))
            first = [bare[place] for place in teaching_order(stacked[~is_captioned], stacked[is_captioned])]
            self.order = list(dict.fromkeys(first + self.order))

    def _check(self) -> Iterator[None]:
        for index in self._to_check:
            item = self._answers.items[index]
            texts = [*item.captions, *item.model_captions]
            with suppress(MediaError, FileNotFoundError):
                cosines = matcher().cosines([item.file] * len(texts), texts)
                if poor := [text for text, cosine in zip(texts, cosines, strict=True) if cosine < LEAST_MATCH]:
                    self.doubtful[index] = poor
            self.progress["checked"] += 1
            yield


def teaching_order(candidates: Tensor, captioned: Tensor) -> list[int]:
    """Ranks feature vectors by greedy facility location.

    Each next one is most like the most candidates that no captioned picture is like yet. So typical pictures come
    first, and each kind gets its turn. Those that the model is least sure of would be the odd ones, which teach little.
    """
    centre = candidates.mean(0)
    own, others = functional.normalize(candidates - centre), functional.normalize(captioned - centre)
    likeness = own @ own.T
    covered = functional.pad(own @ others.T, (0, 1)).amax(1)
    order: list[int] = []
    for _ in range(len(own)):
        gains = (likeness - covered).clamp_(min=0).sum(1)
        gains[order] = -1
        order.append(int(gains.argmax()))
        covered = torch.maximum(covered, likeness[order[-1]])
    return order
