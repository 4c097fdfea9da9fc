"""MSR-VTT's `videodatainfo.json`: a list of clips with their splits, and a list of sentences."""

import re
from pathlib import Path

from dataset_scripts.readers import credits
from dataset_scripts.readers.cells import captions_in, split_in
from dataset_scripts.readers.coco import explained, first_record
from dataset_scripts.readers.format import AnnotationFile, Format
from dataset_scripts.readers.items import Credit, Item, Part
from dataset_scripts.tables.table import cell_text, checked_text


class MsrVtt(Format):
    name = "MSR-VTT JSON"
    is_whole_set = True

    def recognises(self, file: AnnotationFile) -> bool:
        video = first_record(file.document, "videos")
        return "video_id" in video and ("sentences" in file.document or "start time" in video)

    def find(self, folder: Path, files: list[AnnotationFile]) -> list[AnnotationFile]:
        official = [file for file in files if re.match(r"(train_val|test)_videodatainfo\.json", file.path.name)]
        return super().find(folder, official)

    def read(self, file: AnnotationFile) -> Part:
        items: dict[str, Item] = {}
        with explained(file.path, self.name):
            for video in file.document["videos"]:
                name = checked_text(cell_text(video["video_id"]))
                if name in items:
                    raise ValueError(f"{name} is listed twice; give each clip its own id")
                items[name] = Item(name, name, [], split_in(video.get("split")))
            for sentence in file.document.get("sentences") or []:
                if (name := cell_text(sentence["video_id"])) not in items:
                    raise ValueError(f"a sentence is for {name}, which 'videos' does not list; add or remove it")
                items[name].captions += captions_in(sentence["caption"])
        credit = credits.MSR_VTT if "MSR-VTT" in str(file.document.get("info")) else Credit()
        return Part(str(file.path), self.name, file.path.parent, list(items.values()), credit=credit)
