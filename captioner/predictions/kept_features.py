"""Lets captioning use the feature cache, so that after training again the same pictures need no backbone."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dataset_scripts.cache.features import encoded, feature_store, has_lasting_features
from dataset_scripts.cache.file_digests import content_digest
from modeling_captioning.memory import FEATURES_ADVICE, BatchLimit

_MOST_BYTES = 2**30  # Of one backbone's features. A hundred thousand pictures must not fill the disk.


class KeptFeatures:
    def __init__(self, predictor: Any) -> None:
        self._predictor, self._store = predictor, None
        self._limit = BatchLimit("Computing features", FEATURES_ADVICE)
        if has_lasting_features(predictor.model):
            with suppress(OSError):
                self._store = feature_store(predictor.model, predictor.processor)

    def added_to(self, read: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
        """What the pipeline read of each source, with its features. A cache that cannot be used only costs time."""
        store = self._store
        if store is None or not all(digests := list(map(_digest_of, sources))):
            return list(read)
        found = {}
        with suppress(OSError):
            found = {digest: store.read([digest])[0] for digest in digests if digest in store}
        if missing := {digest: one for digest, one in zip(digests, read, strict=True) if digest not in found}:
            new = encoded(list(missing.values()), self._predictor.model, self._predictor.processor, self._limit)
            found |= zip(missing, new.astype(store.dtype), strict=True)
            with suppress(OSError):
                if store.size() < _MOST_BYTES:
                    store.require_space(len(missing))
                    store.append(list(missing), new)
        return [replace(one, features=found[digest]) for digest, one in zip(digests, read, strict=True)]


def _digest_of(source: Any) -> str:
    """Empty for what is not a file, such as a URL or a pipe."""
    file = source.get("file") if isinstance(source, Mapping) else source
    with suppress(OSError):
        if isinstance(file, str) and (os.path.isfile(file) or os.path.isdir(file)):  # noqa: PTH112, PTH113
            return content_digest(Path(file))
    return ""
