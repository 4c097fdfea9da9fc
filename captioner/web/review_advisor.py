"""The models' part in a review: suggestions when asked, and in between, the order, doubts and the grid."""

import logging
import queue
import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from captioner.predictions.kept_features import KeptFeatures
from captioner.predictions.pipelines import pipeline, several_captions
from captioner.web.review_answers import Answers
from captioner.web.review_order import teaching_order
from captioner.web.review_training import Training
from modeling_captioning.media import MediaError
from trainers.adapting import adapter_for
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
    """One thread does all the model work, in pieces so short that a suggestion never waits long."""

    def __init__(
        self,
        answers: Answers,
        pipe: Any,
        decoding: dict[str, Any],
        training: Training | None = None,
        keeps_model: bool = False,
    ) -> None:
        """It takes up each model that `training` finishes; with `keeps_model`, only those from now on."""
        self._trainings, self._tried = training, training.latest_model() if training and keeps_model else None
        self.model: str | None = None  # The name of the trained model in use.
        self.is_captioning = False
        self._rest: dict[int, dict[str, Any] | None] = {}  # None for a file that cannot be read.
        self._answers, self._pipe, self._decoding = answers, pipe, decoding
        self._adapter, self._kept = adapter_for(pipe.model), KeptFeatures(pipe.predictor)
        shuffled = random.Random(0).sample(range(len(answers.items)), len(answers.items))
        self._training = [index for index in shuffled if answers.items[index].split == "train"]
        self.order = self._training + [index for index in shuffled if answers.items[index].split != "train"]
        self.doubtful: dict[int, list[str]] = {}
        self._captioned = [
            (index, item) for index, item in enumerate(answers.items) if item.captions or item.model_captions
        ]
        self.progress = {"ranked": 0, "to_rank": 0, "checked": 0, "to_check": len(self._captioned)}
        self.notices: list[str] = []
        self._asked: queue.LifoQueue[tuple[int, Future] | None] = queue.LifoQueue()  # The latest picture is on screen.
        self._suggest = lru_cache(maxsize=256)(self._suggestions)
        self._thread = threading.Thread(target=self._work, daemon=True)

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

    def _next_to_caption(self) -> list[int]:
        waiting = (
            index for index in self.order if index not in self._answers.entries and not self._answers.captions(index)
        )
        return [index for index in islice(waiting, POOL) if index not in self._rest][:_GRID_BATCH]

    def _caption_more(self) -> None:
        indices, pipe = self._next_to_caption(), self._pipe
        self.is_captioning, found, read = bool(indices), dict.fromkeys(indices), {}
        for index in indices:
            with suppress(MediaError, FileNotFoundError):
                read[index] = self._read(index)
        with self._noting("The grid"):
            has_confidence = pipe.predictor.ngram_frequencies() is not None
            inputs = self._kept.added_to(list(read.values()), [self._answers.items[index].file for index in read])
            written = pipe(inputs, **self._decoding, return_confidence=has_confidence)
            found |= {index: self._as_suggestion(best) for index, (best, *_) in zip(read, written, strict=True)}
        self._rest = self._rest | found  # A copy, since other threads are reading the old one.

    def _read(self, index: int) -> Any:
        item = self._answers.items[index]
        return self._pipe.preprocess({"file": item.file, "context": item.context})

    def _take_new_model(self) -> None:
        if self._trainings and (folder := self._trainings.latest_model()) not in (None, self._tried):
            self._tried = folder
            with self._noting(f"Loading {folder}"):
                self._pipe, self._decoding = pipeline(folder, device=self._pipe.device), {}
                self.model, self._rest = Path(str(folder)).name, {}
                self._kept = KeptFeatures(self._pipe.predictor)
                self._suggest.cache_clear()

    def _work(self) -> None:
        chores = zip_longest(self._guarded(self._rank, "Ordering"), self._guarded(self._check, "Checking captions"))
        is_idle = False
        while True:
            try:
                asked = self._asked.get(timeout=_SECONDS_IDLE * is_idle)
            except queue.Empty:
                self._take_new_model()
                if self.is_captioning:
                    self._caption_more()
                # A training needs the cores more than the chores do.
                is_training = bool(self._trainings and self._trainings.is_running)
                is_idle = not self.is_captioning and (is_training or next(chores, None) is None)
                continue
            if asked is None:
                return
            index, result = asked
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(self._suggest(index))
                except Exception as error:  # The page shows it, and the review goes on.
                    result.set_exception(error)

    def _guarded(self, chore: Callable[[], Iterator[None]], name: str) -> Iterator[None]:
        with self._noting(name):
            yield from chore()

    @contextmanager
    def _noting(self, work: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Writing captions does not depend on it.
            if (notice := f"{work} has stopped: {error}") not in self.notices:
                self.notices.append(notice)
                logger.warning("%s", notice)

    def _suggestions(self, index: int) -> list[dict[str, Any]]:
        options = self._decoding | several_captions(self._pipe, self._decoding, _SUGGESTIONS)
        # The page shows no ranking, and its samples cost a slow model more than the suggestions do.
        calibration = self._pipe.predictor.calibration()
        options["return_confidence"] = calibration is not None and calibration.kind == "probability"
        file = self._answers.items[index].file
        (found,) = self._pipe(self._kept.added_to([self._read(index)], [file]), **options)
        distinct = {one["generated_text"]: one for one in found if one["generated_text"].strip()}
        return list(map(self._as_suggestion, distinct.values()))

    def _as_suggestion(self, caption: dict[str, Any]) -> dict[str, Any]:
        sureness = {name: caption.get(name) for name in ("confidence", "confidence_kind")}
        return {"text": caption["generated_text"], "model": self.model, **sureness}

    def _rank(self) -> Iterator[None]:
        """The order is put right each time that the pictures seen have doubled."""
        has_caption = {index: bool(self._answers.captions(index)) for index in self._training}
        bare = [index for index in self._training if not has_caption[index]][:POOL]
        known = [index for index in self._training if has_caption[index]][: POOL if bare else 0]
        pool = [index for pair in zip_longest(bare, known) for index in pair if index is not None]
        self.progress["to_rank"], next_ranking = len(pool), _FIRST_RANKING
        vectors: dict[int, Tensor] = {}
        for start in range(0, len(pool), _FILES_AT_ONCE):
            vectors |= self._readable(pool[start : start + _FILES_AT_ONCE])
            seen = min(len(pool), start + _FILES_AT_ONCE)
            if seen >= min(next_ranking, len(pool)):
                self._reorder(vectors)
                next_ranking *= 2
            self.progress["ranked"] = seen
            yield

    def _readable(self, indices: list[int]) -> dict[int, Tensor]:
        files = [self._answers.items[index].file for index in indices]
        with suppress(MediaError, FileNotFoundError):
            return dict(zip(indices, self._adapter.embed(files), strict=True))
        alone = [self._readable([index]) for index in indices] if len(indices) > 1 else []
        return {index: vector for part in alone for index, vector in part.items()}

    def _reorder(self, vectors: dict[int, Tensor]) -> None:
        is_captioned = torch.tensor([bool(self._answers.captions(index)) for index in vectors], dtype=torch.bool)
        bare = [index for index, captioned in zip(vectors, is_captioned, strict=True) if not captioned]
        if bare:
            stacked = torch.stack(list(vectors.values()))
            first = [bare[place] for place in teaching_order(stacked[~is_captioned], stacked[is_captioned])]
            self.order = list(dict.fromkeys(first + self.order))

    def _check(self) -> Iterator[None]:
        for index, item in self._captioned:
            texts = [*item.captions, *item.model_captions]
            with suppress(MediaError, FileNotFoundError):
                cosines = matcher().cosines([item.file] * len(texts), texts)
                if poor := [text for text, cosine in zip(texts, cosines, strict=True) if cosine < LEAST_MATCH]:
                    self.doubtful[index] = poor
            self.progress["checked"] += 1
            yield
