"""The model that comes with the package: a model folder without its backbone, which downloads from the Hub."""

import json
import logging
import math
from pathlib import Path

import safetensors.torch
import torch
from tokenizers import Tokenizer
from transformers import GenerationConfig, initialization

from .backbones import load_backbone
from .model_folder import pinned
from .modeling_lstm import LstmCaptionerConfig, LstmCaptionerForConditionalGeneration

logger = logging.getLogger(__name__)

FOLDER = Path(__file__).parent.parent / "model_cards" / "bundled"
DECODER_NAME = "decoder.safetensors"
BACKBONE_NAME = "backbone.json"


def bundled_words() -> set[str]:
    return set(Tokenizer.from_file(str(FOLDER / "tokenizer.json")).get_vocab())


def backbone_name() -> str:
    return json.loads((FOLDER / BACKBONE_NAME).read_bytes())["name"]


def load_bundled(folder: Path | None = None) -> LstmCaptionerForConditionalGeneration:
    folder = folder or FOLDER
    source = json.loads((folder / BACKBONE_NAME).read_text(encoding="utf-8"))
    logger.info("Using the bundled model. Its backbone, %s, downloads once.", source["name"])
    try:
        backbone, _ = load_backbone(source["name"])
    except (OSError, ValueError) as error:
        raise ValueError(
            f"The bundled model needs its backbone, which could not be downloaded: {str(error).splitlines()[0]}"
        ) from error
    with initialization.no_init_weights():
        model = LstmCaptionerForConditionalGeneration(LstmCaptionerConfig.from_pretrained(folder))
    model.config.backbone_revision = pinned(source["name"])["revision"]
    wanted = model.encoder.backbone.state_dict()
    weights = {f"encoder.backbone.{name}": weight for name, weight in backbone.state_dict().items() if name in wanted}
    decoder = safetensors.torch.load_file(folder / DECODER_NAME)
    weights |= {name: weight.float() if weight.is_floating_point() else weight for name, weight in decoder.items()}
    model.load_state_dict(weights, assign=True)
    if not math.isclose(weight_sum(model), source["weight_sum"], rel_tol=1e-6):
        raise ValueError(
            f"The weights of {source['name']} are not those that the bundled model was trained with. Delete them from "
            "the Hugging Face cache and try again, or upgrade captioner."
        )
    model.generation_config = GenerationConfig.from_pretrained(folder)
    model.read_files(folder)
    return model.eval()


@torch.no_grad()
def weight_sum(model: LstmCaptionerForConditionalGeneration) -> float:
    return sum(float(weight.cpu().abs().sum(-1).sum(dtype=torch.float64)) for weight in model.encoder.parameters())
