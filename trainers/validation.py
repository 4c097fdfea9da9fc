"""Captions a split, on any number of processes, and scores the result.

CIDEr-D picks the weights where it can. It gives no weight to what all captions say, and little to long ones. So its sum
with ROUGE-L picks them with under 8 validation inputs, with captions of over 25 words, or where one input's caption
scores a ROUGE-L of over 70 against another's. With under 50 inputs, document frequencies come from the training
captions.

In the log, `reward`, `baseline` and `advantage` are means over the samples, times 100 unless a function is part of the
reward. `rewards/NAME/mean` is one part of it, in its own units. `entropy` is that of the next token: near 0, the model
has stopped exploring. The RL `loss` says little.
"""

import statistics
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object, send_to_device
from torch import Tensor
from torch.utils.data import DataLoader

from caption_common.progress import progress_bar
from caption_metrics import DocumentFrequencies, Facts, score
from caption_metrics.diagnostics import diagnose, exact_share, mistakes_in
from caption_metrics.tokenizers import split_captions
from modeling_captioning.modeling_base import Captioner
from modeling_captioning.pipeline_captioning import BatchLimit
from modeling_captioning.processing_captioning import IGNORED
from trainers.rows import Batch, Examples, Rows, already_batched

VALIDATION_ADVICE = "Free the device, or decode with fewer beams: `decoding: {num_beams: 1}` in a recipe."

# Below this many inputs, a split's own document frequencies say too little, and equal scores are common.
FEW_INPUTS = 50
FROM_TRAINING = f"of the training captions, since there are under {FEW_INPUTS} validation inputs"
CIDER_AND_ROUGE = "cider_d_plus_rouge_l"
WITH_FACTS = "cider_d_plus_rouge_l_plus_facts"
_LONG_CAPTION = 25  # tokens
_ALIKE_ROUGE = 70
_HANDFUL = 8
_INPUTS_COMPARED = 500


@dataclass
class Validation:
    captions: list[str]
    metrics: dict[str, float] = field(default_factory=dict)
    signature: str = ""
    item_scores: list[float] = field(default_factory=list)  # CIDEr-D
    mistakes: dict[str, Any] = field(default_factory=dict)
    object_logits: Tensor | None = None
    objects_present: Tensor | None = None

    def score_captions(
        self, references: list[list[str]], facts: Facts, tokenizer: str, training: list[list[str]] | None
    ) -> None:
        """With `training`, each training input's captions, CIDEr-D takes its document frequencies from those."""
        frequencies = DocumentFrequencies.from_references(training, tokenizer) if training else None
        names = ("bleu", "rouge_l", "cider_d")
        options: dict[str, Any] = {"tokenizer": tokenizer, "document_frequencies": frequencies, "per_item": True}
        scores = score(self.captions, references, names, **options)
        self.signature, self.item_scores = scores["signature"], scores["per_item"]["cider_d"]
        headline = {name: scores[name] for name in ("cider_d", "bleu_4", "rouge_l")}
        headline[CIDER_AND_ROUGE] = scores["cider_d"] + scores["rouge_l"]
        if facts:
            headline["facts"] = 100 * float(facts.shares_right(self.captions).mean())
            headline[WITH_FACTS] = headline[CIDER_AND_ROUGE] + headline["facts"]
        self.mistakes = mistakes_in(self.captions, references, facts)
        headline["exact_match"] = exact_share(self.captions, references)
        self.metrics = {**headline, **self.metrics, **diagnose(self.captions, None, tokenizer)}


def validation_loader(rows: Rows, batch_size: int, with_targets: bool = True, **loader_options: Any) -> DataLoader:
    """Deals whole batches out to the processes, so that each input is captioned once and as by a single process."""
    batches, processes = [batch.tolist() for batch in torch.arange(len(rows)).split(batch_size)], PartialState()
    return DataLoader(
        Examples(rows, None, with_targets),
        batch_sampler=batches[processes.process_index :: processes.num_processes],
        collate_fn=already_batched,
        **loader_options,
    )


@torch.no_grad()
def validate(loader: DataLoader, limit: BatchLimit) -> Validation:
    """The captions, and the figures that need the model: the loss, and the scores of any extra tasks."""
    examples: Any = loader.dataset
    rows: Rows = examples.rows
    model = rows.model.eval()

    def run_part(batch: Batch, indices: list[int]) -> dict[str, Any]:
        return _run_batch(model, send_to_device(examples.part_of(batch, indices), model.device))

    batches = progress_bar(loader, desc="Captioning batch", unit="batch", delay=5, leave=False, disable=None)
    local = [result for batch in batches for result in limit.map(partial(run_part, batch), batch["examples"])]
    results = sorted(gather_object(local), key=lambda result: result["first_row"])
    validation = Validation([caption for result in results for caption in result["captions"]])
    if not all(rows.captions) or "loss" not in results[0]:
        return validation

    labelled = sum(result["labelled"] for result in results)
    for name in ("loss", "word_loss") if model.task_names() else ("loss",):
        validation.metrics[name] = sum(result[name] for result in results) / labelled
    if tagged := sum(result.get("tags", 0) for result in results):
        validation.metrics["tag_accuracy"] = 100 * sum(result["right_tags"] for result in results) / tagged
    if rows.object_counts is not None and rows.object_counts.any():
        labelled = torch.tensor([objects is not None for objects in rows.dataset["objects"][:]])
        validation.object_logits = torch.cat([result["object_logits"] for result in results])[labelled]
        validation.objects_present = present = rows.object_counts[labelled] > 0
        validation.metrics["object_map"] = mean_average_precision(validation.object_logits, present)
        # Label frequencies give every image the same scores, which ranks them no better than this.
        validation.metrics["object_map_by_frequency"] = mean_average_precision(torch.zeros(present.shape), present)
    return validation


def _run_batch(model: Captioner, batch: Batch) -> dict[str, Any]:
    inputs, targets = model.encoded(batch["inputs"]), batch.get("targets")
    result = {"first_row": batch["rows"][0], "captions": model.caption(inputs)}
    if targets:
        targets = targets | {"labels": model.validation_labels(targets["labels"])}
        output = model(**inputs, **targets)
        result["labelled"] = int((targets["labels"][..., 0] != IGNORED).sum())
        result["loss"] = float(output.loss) * result["labelled"]
        if model.task_names():
            result["word_loss"] = float(model.fair_word_loss(inputs, targets["labels"], output)) * result["labelled"]
        if "tag_labels" in targets:
            tagged = targets["tag_labels"] != IGNORED
            result["tags"] = int(tagged.sum())
            result["right_tags"] = int((output.predicted_tags == targets["tag_labels"])[tagged].sum())
        if "object_counts" in targets:
            result["object_logits"] = output.object_logits.cpu()
    return result


def mean_average_precision(scores: Tensor, present: Tensor) -> float:
    """In percent, over the categories that occur. Images with equal scores share a rank."""
    precisions = []
    for column, truth in zip(scores.T.numpy(), present.T.numpy(), strict=True):
        if truth.any():
            hits = np.sort(column[truth])
            ranked_as_high = len(column) - np.searchsorted(np.sort(column), hits)
            precisions.append(np.mean((len(hits) - np.searchsorted(hits, hits)) / ranked_as_high))
    return 100 * float(np.mean(precisions))


def deciding_metric(references: list[list[str]], tokenizer: str, has_facts: bool = False) -> str:
    """CIDEr-D where it works, and otherwise its sum with ROUGE-L, and with the percentage of facts that are right.

    CIDEr-D gives no weight to what all captions say, and falls to nothing where lengths differ by 15 tokens. So on
    a handful of captions, or on alike or long ones, it can rank gibberish above a caption that is nearly right.
    """
    if has_facts:
        return WITH_FACTS
    if len(references) < _HANDFUL:
        return CIDER_AND_ROUGE
    captions = [captions[0] for captions in references[:: 1 + len(references) // _INPUTS_COMPARED]]
    if statistics.median(map(len, split_captions(captions, tokenizer))) > _LONG_CAPTION:
        return CIDER_AND_ROUGE
    half = len(captions) // 2  # Neighbours are often of one class.
    others = [[caption] for caption in captions[half:] + captions[:half]]
    likeness = score(captions, others, "rouge_l", tokenizer=tokenizer)["rouge_l"]
    return CIDER_AND_ROUGE if likeness > _ALIKE_ROUGE else "cider_d"
