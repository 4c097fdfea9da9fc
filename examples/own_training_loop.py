"""XE and then SCST with no Trainer, on one device or on several.

    accelerate launch examples/own_training_loop.py my-photos --output-dir my-captioner

SCST is Eq. 13 of Chen et al. (2021) with the greedy caption as the only comparison. On all of MS COCO, that paper
has a CIDEr of 96.5 after XE and 110.4 after SCST. Unlike the trainers, this loop neither caches features nor validates.
"""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

from captioner import CaptioningProcessor, LstmCaptionerForConditionalGeneration, load_captions, prepare_reward

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data")
parser.add_argument("--output-dir", required=True)
parser.add_argument("--backbone", default="microsoft/resnet-50")
parser.add_argument("--xe-epochs", type=int, default=20)
parser.add_argument("--rl-epochs", type=int, default=2)
args = parser.parse_args()

accelerator = Accelerator()
set_seed(0)
train = load_captions(args.data, split="train").filter(bool, input_columns="captions")
files, references = train["file"][:], train["captions"][:]
processor = CaptioningProcessor.from_backbone(args.backbone, references)
captioner = LstmCaptionerForConditionalGeneration.from_backbone(args.backbone, processor)
reward = prepare_reward("cider_d", references)

optimizer = torch.optim.AdamW([weight for weight in captioner.parameters() if weight.requires_grad])
loader = DataLoader(range(len(train)), batch_size=16, shuffle=True)
# Losses come from `model`, which joins the gradients of all processes. Decoding calls `captioner` itself.
model, optimizer, loader = accelerator.prepare(captioner, optimizer, loader)
set_seed(0, device_specific=True)  # Each process draws samples of its own.
model.train()


def xe_loss(rows: list[int]) -> torch.Tensor:
    captions = [references[row][torch.randint(len(references[row]), ())] for row in rows]
    return model(**processor(images=[files[row] for row in rows], captions=captions).to(accelerator.device)).loss


def scst_loss(rows: list[int]) -> torch.Tensor:
    features = captioner.encode(**processor(images=[files[row] for row in rows]).to(accelerator.device))
    words = captioner.roll_out(features=features, samples=1, greedy=True).words  # (inputs, 2, steps)
    has_ended = (words == captioner.config.eos_token_id).any(-1).flatten().tolist()
    scores = reward([row for row in rows for _ in range(2)], processor.batch_decode(words.flatten(0, 1)), has_ended)
    sampled, greedy = torch.tensor(scores, dtype=torch.float32, device=accelerator.device).view(-1, 2).T
    log_probs = model(features=features, rollout=words[:, :1]).log_probs[:, 0]  # (inputs,)
    return -((sampled - greedy) * log_probs).mean()


for loss_of, epochs, rate in [(xe_loss, args.xe_epochs, 2e-3), (scst_loss, args.rl_epochs, 5e-5)]:
    optimizer.param_groups[0]["lr"] = rate
    for epoch in range(epochs):
        for rows in loader:
            accelerator.backward(loss := loss_of(rows.tolist()))
            accelerator.clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.print(f"Epoch {epoch + 1}: {loss_of.__name__} {loss.item():.3f}")

if accelerator.is_main_process:
    captioner.save_pretrained(args.output_dir)
accelerator.end_training()
