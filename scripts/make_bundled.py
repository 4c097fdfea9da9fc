"""Trains the bundled model, and writes it into the package.

    python scripts/make_bundled.py COCO_TEXT COCO_PHOTOS WORK_FOLDER

COCO_TEXT holds val2014_captions_by_id.json, karpathy_splits/coco_restval.txt and val2017_ids.txt. COCO_PHOTOS holds
a dataset_coco.json and its photos. Only `restval` is learnt from, less the photos that are test data in COCO 2017.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch
from datasets import Dataset

import captioner
from modeling_captioning import LstmCaptionerForConditionalGeneration
from modeling_captioning.bundled import BACKBONE_NAME, DECODER_NAME, FOLDER, weight_sum
from modeling_captioning.model_folder import CALIBRATION_NAME
from trainers.preparing import attach_seen, seen_by

# Trained on with few captions, a model that does not know how to go on would stop after one of these.
NON_FINAL = ["a", "an", "the", "its", "their", "some", "and", "or", "is", "are", "of", "by", "with", "at", "from"]


def main(text_folder: Path, photo_folder: Path, work: Path) -> None:
    names = (text_folder / "karpathy_splits/coco_restval.txt").read_text().split()
    restval = {str(int(Path(name).stem.rpartition("_")[2])) for name in names}
    allowed = restval - set((text_folder / "val2017_ids.txt").read_text().split())
    captions = json.loads((text_folder / "val2014_captions_by_id.json").read_bytes())

    photos = captioner.load_captions(photo_folder, instances="none")
    photos["train"] = photos["train"].select([row for row, name in enumerate(photos["train"]["id"]) if name in allowed])
    del photos["test"]
    rows = [{"id": name, "captions": captions[name]} for name in sorted(allowed)]
    texts = Dataset.from_list(rows)
    for fact in ("dataset_name", "citation", "license", "homepage"):
        setattr(texts.info, fact, getattr(photos["train"].info, fact))

    captioner.train(photos, work, texts=texts, recipe=FOLDER / "recipe.yaml")
    model = captioner.pipeline(work).model
    model.generation_config.non_final_tokens = model.processor.tokenizer.convert_tokens_to_ids(NON_FINAL)
    # Users do not have its data: they need not bring it to train on, and its confidence was not fitted on theirs.
    attach_seen(model, seen_by(model).as_inherited())
    model.attach(CALIBRATION_NAME, replace(model.calibration(), inputs=torch.tensor(0)).to_bytes())
    save_bundled(model, model.config.backbone_name)


def save_bundled(model: LstmCaptionerForConditionalGeneration, backbone: str, folder: Path = FOLDER) -> None:
    """Keeps the decoder's matrices in half precision. `backbone` is where the frozen backbone loads from."""
    folder.mkdir(parents=True, exist_ok=True)
    decoder = {name: weight for name, weight in model.state_dict().items() if not name.startswith("encoder.")}
    safetensors.torch.save_file(
        {name: w.half() if w.ndim == 2 else w for name, w in decoder.items()}, folder / DECODER_NAME
    )
    source = {"name": backbone, "weight_sum": weight_sum(model)}
    (folder / BACKBONE_NAME).write_text(json.dumps(source, indent=1) + "\n", encoding="utf-8")
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    model.write_files(folder)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
