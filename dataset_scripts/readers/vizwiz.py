"""VizWiz-Captions: COCO's layout, with marks on the captions that describe nothing."""

import logging
from pathlib import Path

from dataset_scripts.readers.coco import OfficialCoco, explained, first_record
from dataset_scripts.readers.format import AnnotationFile
from dataset_scripts.readers.items import Part

logger = logging.getLogger(__name__)

_MARKS = ("is_rejected", "is_precanned")


class VizWiz(OfficialCoco):
    name = "VizWiz JSON"

    def recognises(self, file: AnnotationFile) -> bool:
        return super().recognises(file) and bool(first_record(file.document, "annotations").keys() & _MARKS)

    def find(self, folder: Path, files: list[AnnotationFile]) -> list[AnnotationFile]:
        return []  # Its files are named for their splits, as any tables may be.

    def read(self, file: AnnotationFile) -> Part:
        every = file.document["annotations"]
        with explained(file.path, self.name):
            file.document["annotations"] = kept = [one for one in every if not any(map(one.get, _MARKS))]
        if len(kept) < len(every):
            logger.warning("%s: left out %d captions that are rejected or canned.", file.path, len(every) - len(kept))
        return super().read(file)
