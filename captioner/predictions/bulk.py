"""Finds the inputs that paths name, and captions them a batch at a time, going on past those that cannot be read."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from caption_common.progress import progress_bar
from dataset_scripts.cache import content_digest
from dataset_scripts.feature_cache import cached_features, encoded, feature_store, has_lasting_features
from dataset_scripts.readers.columns import files_in, id_column_for
from dataset_scripts.readers.items import ReadOptions
from dataset_scripts.readers.marks import short_digest
from dataset_scripts.readers.media_search import by_products
from dataset_scripts.readers.rows import with_feature_column
from dataset_scripts.schema import Locator, is_locator, parse_locator
from dataset_scripts.stored_features import FeatureIndex, read_features
from dataset_scripts.tables.arrow import read_dataset, stored_picture
from dataset_scripts.tables.table import Table
from modeling_captioning.devices import FEATURES_ADVICE, best_device, read_ahead
from modeling_captioning.media import MEDIA_SUFFIXES, MediaError, is_url
from modeling_captioning.media_clips import natural_order
from modeling_captioning.pipeline_captioning import BatchLimit
from modeling_captioning.words import ContextError

_MOST_BYTES = 2**30  # Of one backbone's features. A hundred thousand pictures must not fill the disk.

Fail = Callable[[str], None]  # Takes the message about one input.
Captioned = tuple[str, Any, list[dict[str, Any]]]  # An input's name, what was read of it, and its captions.


def paths_in(given: Any) -> list[str]:
    """Pictures that are in memory, or embedded in a data set, get a file in the cache."""
    if isinstance(given, Mapping):
        return [path for split in given.values() for path in paths_in(split)]
    if hasattr(given, "column_names"):
        return _inputs_of(read_dataset(given, "the data set"))
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if strays := [one for one in listed if not isinstance(one, str | os.PathLike | Image.Image)]:
        raise ValueError(f"Cannot caption this {type(strays[0]).__name__}. Give paths, or use captioner.pipeline().")
    return [stored_picture(one) if isinstance(one, Image.Image) else os.fspath(one) for one in listed]


def _inputs_of(table: Table) -> list[str]:
    column = with_feature_column(table, ReadOptions(), Path.cwd()).file_column
    if column is None:
        return files_in(table)
    ids = id_column_for(table, column, table.columns)
    return [
        str(Locator(str(row[ids] if ids else number), Path(row[column].path if row[column] else ""), is_own_file=True))
        for number, row in enumerate(table.rows)
    ]


def find_inputs(paths: Sequence[str], fail: Fail, frames: bool, recursive: bool, leave_out: Path | None) -> list[str]:
    """Each input once, spelt as it was given. Anything but a folder is kept, for the reader to judge."""
    inputs: dict[str, str] = {}
    for path in paths:
        found = [path]
        if not frames and not is_url(path) and os.path.isdir(path):  # noqa: PTH112 (raises for no name)
            found = _media_in(path, fail, recursive, leave_out and leave_out.resolve())
        if not found:
            fail(f"{path}: the folder holds no pictures or clips; check the path and the files' suffixes")
        for file in found:
            inputs.setdefault(identity(file), file)
    return list(inputs.values())


def _media_in(folder: str, fail: Fail, recursive: bool, leave_out: Path | None) -> list[str]:
    def unreadable(error: OSError) -> None:
        fail(f"{error.filename}: the folder cannot be listed ({error.strerror}); check its permissions")

    def visible(names: list[str]) -> list[str]:
        return sorted((name for name in names if not name.startswith(".")), key=natural_order)

    files: list[Path] = []
    for parent, folders, names in os.walk(Path(folder), onerror=unreadable):
        folders[:] = [name for name in visible(folders) if recursive and Path(parent, name).resolve() != leave_out]
        files += [Path(parent, name) for name in visible(names) if Path(name).suffix.lower() in MEDIA_SUFFIXES]
    by_name = {str(file.relative_to(folder)): file for file in files}
    passed_over = by_products(folder, list(by_name))
    return [str(file) for name, file in by_name.items() if name not in passed_over]


def identity(file: str) -> str:
    """The same for every spelling of a path. A link to a file is an input of its own."""
    if is_url(file):
        return file
    path = Path(file)
    return os.path.realpath(path) if path.name in ("", "..") else str(Path(os.path.realpath(path.parent), path.name))


def stored_inputs(given: Sequence[str], features: Sequence[str]) -> dict[str, str]:
    """Where the features of each id are. Empty if the inputs are files."""
    located = [parse_locator(one) for one in dict.fromkeys(given) if is_locator(one)]
    if features:
        index = FeatureIndex(features)
        if given:
            return {name: str(index.find([name])) for name in given}
        located = index.locators
    inputs = {locator.id: str(locator) for locator in located}
    if len(inputs) < len(located):
        twice = Counter(locator.id for locator in located).most_common(1)[0][0]
        raise ValueError(f"Several stored features have the id {twice!r}. Caption one file or split at a time.")
    return inputs


def with_facts(inputs: dict[str, str], columns: Sequence[str], for_all: dict[str, Any], given: Any) -> dict[str, Any]:
    """Each file with the facts that a model needs: those `for_all`, over its row's if a data set was `given`."""
    if unknown := for_all.keys() - set(columns):
        raise ValueError(f"This model was not trained with the fact {min(unknown)!r}. Leave it out of --context.")
    if not columns:
        return inputs
    facts = dict.fromkeys(inputs, for_all)
    if hasattr(given, "column_names") and not isinstance(given, Mapping):
        rows = given.select_columns([name for name in ("context", *columns) if name in given.column_names])
        pairs = [
            (file, {**(row.get("context") or row), **for_all}) for file, row in zip(paths_in(given), rows, strict=False)
        ]
        facts |= dict(pairs)
        if twice := [file for file, own in pairs if own != facts[file]]:
            raise ValueError(f"{twice[0]} comes with different facts in two rows. Use captioner.pipeline() for those.")
    if missing := [name for own in facts.values() for name in columns if name not in own]:
        raise ValueError(
            f"This model needs facts about each picture. Give a table that has the column {missing[0]!r} as --data, or "
            f"--context {missing[0]}=VALUE."
        )
    return {name: {"file": file, "context": facts[name]} for name, file in inputs.items()}


def captioned(pipe: Any, inputs: dict[str, Any], batch_size: int, fail: Fail, options: dict) -> Iterator[Captioned]:
    """Takes each input by its name, in any form that the pipeline does."""
    if not pipe.processor.feature_size and any(map(_is_stored, inputs.values())):
        raise ValueError("This model reads pictures and clips, not stored features. Give it those, without --features.")
    # A log gets a line now and then, and none for a few files.
    interval, fewest = (0.1, 2) if sys.stderr.isatty() else (30, batch_size + 1)
    with progress_bar(
        total=len(inputs), desc="Captioning", unit="file", mininterval=interval, disable=len(inputs) < fewest
    ) as progress:

        def pass_over(message: str) -> None:
            fail(message)
            progress.update()

        readable, kept = _read(pipe, inputs, pass_over, ahead=batch_size), KeptFeatures(pipe.model)
        while batch := dict(islice(readable, batch_size)):
            read = kept.added_to(list(batch.values()), [inputs[name] for name in batch])
            results = pipe(read, batch_size=batch_size, **options)
            progress.update(len(batch))
            yield from zip(batch, batch.values(), results, strict=True)


def captioned_by_all(
    pipe: Any, inputs: dict[str, Any], batch_size: int, fail: Fail, options: dict
) -> Iterator[Captioned]:
    """Each process of a launcher takes every nth input. After each batch, the first gets what all have found."""
    from accelerate import PartialState
    from accelerate.utils import gather_object

    processes = PartialState(cpu=best_device().type == "cpu")
    if len(set(gather_object([short_digest("\0".join(inputs))]))) > 1:
        raise ValueError("The processes see different inputs or outputs. All nodes must share those folders.")
    share = dict(islice(inputs.items(), processes.process_index, None, processes.num_processes))
    failures: list[str] = []
    own = captioned(pipe, share, batch_size, failures.append, options)
    while True:
        results = gather_object([(name, None, captions) for name, _, captions in islice(own, batch_size)])
        messages = gather_object(list(failures))
        failures.clear()
        if processes.is_main_process:
            for message in messages:
                fail(message)
            yield from results
        if not results:
            return


def _read(pipe: Any, inputs: dict[str, Any], fail: Fail, ahead: int) -> Iterator[tuple[str, Any]]:
    def read(source: Any) -> Any:
        return pipe.preprocess(read_features(source) if _is_stored(source) else source)

    for name, reading in zip(inputs, read_ahead(read, inputs.values(), pipe.model.device, ahead), strict=True):
        try:
            yield name, reading.result()
        except MediaError as error:
            fail(f"{name}: {error.reason}")
        except ContextError as error:
            fail(f"{name}: {error}")


def _is_stored(source: Any) -> bool:
    return isinstance(source, str) and is_locator(source)


class KeptFeatures:
    """Lets captioning use the feature cache, so that after training again the same pictures need no backbone."""

    def __init__(self, model: Any) -> None:
        self._model, self._store = model, None
        self._limit = BatchLimit("Computing features", FEATURES_ADVICE)
        if has_lasting_features(model):
            with suppress(OSError):
                self._store = feature_store(model, model.processor)

    def vectors_of(self, files: Sequence[str]) -> Any:
        """Each file's mean feature. Training then finds its features in the cache."""
        model = self._model
        if self._store is not None:
            features = cached_features(files, model, model.processor, store=self._store)
            return model.vectors({"features": features[range(len(files))]})
        read = model.reader_for(files)
        with torch.no_grad():
            return torch.cat([model.vectors(model.encoded(model.stack([read(file)]))) for file in files])

    def added_to(self, read: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
        """What the pipeline read of each source, with its features. A cache that cannot be used only costs time."""
        store = self._store
        if store is None or not all(digests := list(map(_digest_of, sources))):
            return list(read)
        found = {}
        with suppress(OSError):
            found = {digest: store.read([digest])[0] for digest in digests if digest in store}
        if missing := {digest: one for digest, one in zip(digests, read, strict=True) if digest not in found}:
            new = encoded(list(missing.values()), self._model, self._model.processor, self._limit)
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
