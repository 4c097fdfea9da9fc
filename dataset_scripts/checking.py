"""Finds what would spoil a run before it starts: unusable files, items without captions, pictures in two splits."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from caption_common.progress import progress_bar
from dataset_scripts.cache import Memory, file_digests, file_stamp
from dataset_scripts.fingerprints import fingerprints_of, picture_numbers
from dataset_scripts.schema import all_captions, is_locator
from dataset_scripts.tables.names import some

logger = logging.getLogger(__name__)

_PROBLEMS_NAMED = 200


@dataclass(frozen=True)
class Problem:
    file: str
    reason: str


@dataclass(frozen=True)
class DataReport:
    """`in_two_splits` has, for each picture that is in several splits, its files by split."""

    problems: list[Problem]
    in_two_splits: list[dict[str, list[str]]]
    without_captions: dict[str, list[str]]


def check_data(data: Any) -> DataReport:
    """Reads every file of a `DatasetDict` that has not passed before."""
    problems = _problems_in(data)
    copies = _in_two_splits(data, {problem.file for problem in problems}) if len(data) > 1 else []
    return DataReport(problems, copies, _without_captions(data))


def _problems_in(data: Any) -> list[Problem]:
    return problems_of(list(dict.fromkeys(file for rows in data.values() for file in rows["file"][:])))


def _without_captions(data: Any) -> dict[str, list[str]]:
    return {
        split: names
        for split, rows in data.items()
        if (names := [name for name, texts in zip(rows["id"][:], all_captions(rows), strict=True) if not texts])
    }


def require_usable(data: Any, skip_unusable: bool) -> tuple[Any, dict[str, int]]:
    """The data without its unusable files, and how many each split lost. Unless skipping, any is an error."""
    problems = _problems_in(data)
    if problems and not skip_unusable:
        lines = [f"  {problem.file}: {problem.reason}" for problem in problems[:_PROBLEMS_NAMED]]
        if len(problems) > _PROBLEMS_NAMED:
            lines.append(f"  and {len(problems) - _PROBLEMS_NAMED:,} more, which `captioner check` lists")
        count, remedy = describe_problems(problems)
        raise ValueError("\n".join([f"{count}:", *lines, f"{remedy}, or leave them out with --skip-unusable."]))
    for split, names in _without_captions(data).items():
        logger.warning("%s: no captions for %s of its items: %s.", split, f"{len(names):,}", some(names))
    unusable = {problem.file for problem in problems}
    kept, skipped = {}, {}
    for split, rows in data.items():
        good = [index for index, file in enumerate(rows["file"][:]) if file not in unusable]
        skipped[split] = len(rows) - len(good)
        if skipped[split]:
            logger.warning(
                "%s: skipping %s of %s files, which are unusable.", split, f"{skipped[split]:,}", f"{len(rows):,}"
            )
        if good:
            kept[split] = rows.select(good, keep_in_memory=True) if skipped[split] else rows
    if unusable and not kept:
        first = problems[0]
        if is_locator(first.file):
            raise ValueError(f"No input's features are usable; for one, {first.file}: {first.reason}.")
        raise ValueError(f"No media file is usable; for one, {first.file}: {first.reason} Is --media the right folder?")
    return type(data)(kept), skipped


def input_digests(files: list[str]) -> list[str]:
    """Of the content of media files, or of stored features."""
    if not any(map(is_locator, files)):
        return file_digests(files)
    from dataset_scripts.stored_features import feature_digests  # This imports torch.

    return feature_digests(files)


def describe_copies(copies: dict[str, list[str]]) -> str:
    return " = ".join(f"{file} ({split})" for split, files in copies.items() for file in files)


def describe_problems(problems: list[Problem]) -> tuple[str, str]:
    """How many inputs cannot be used, and the remedy."""
    if is_locator(problems[0].file):
        return f"The features of {len(problems):,} of the inputs cannot be used", "Repair them"
    remedy = "Repair them, name their folder with --media or their stored features with --features"
    return f"{len(problems):,} of the media files cannot be used", remedy


def problems_of(files: list[str]) -> list[Problem]:
    if any(map(is_locator, files)):
        from dataset_scripts.stored_features import feature_faults

        if media := [file for file in files if not is_locator(file)]:
            raise ValueError(f"Some inputs are stored features, and some are media: {some(media, 3)}. Give one kind.")
        return [Problem(*fault) for fault in feature_faults(files).items()]
    problems = []
    # Another release may judge files differently.
    with Memory(f"usable-{version('captioner')}") as memory:
        for file in progress_bar(files, desc="Checking files", unit="file", delay=1, mininterval=1, leave=False):
            try:
                stamp = file_stamp(file)
            except (OSError, ValueError):
                stamp = None
            if stamp and memory.recall(file, stamp):
                continue
            if reason := _fault(file):
                problems.append(Problem(file, reason))
            elif stamp:
                memory.remember(file, stamp, "usable")
    return problems


def _fault(file: str) -> str | None:
    # This imports torch, which a check of files that have all passed before never needs.
    from modeling_captioning.media import MediaError, check_media

    try:
        check_media(file)
    except MediaError as error:
        return error.reason
    return None


def _in_two_splits(data: Any, unusable: set[str]) -> list[dict[str, list[str]]]:
    usable = [(split, file) for split, rows in data.items() for file in rows["file"][:] if file not in unusable]
    places: dict[int, dict[str, list[str]]] = defaultdict(dict)
    for (split, file), picture in zip(usable, picture_numbers(fingerprints_of([f for _, f in usable])), strict=True):
        places[picture].setdefault(split, []).append(file)
    return [copies for copies in places.values() if len(copies) > 1]
