"""Chooses the validation score that picks a model's weights, to suit the captions."""

import statistics

from caption_metrics import score
from caption_metrics.tokenizers import split_captions

# Below this many inputs, a split's own document frequencies say too little, and equal scores are common.
FEW_INPUTS = 50
CIDER_AND_ROUGE = "cider_d_plus_rouge_l"
WITH_FACTS = "cider_d_plus_rouge_l_plus_facts"
_LONG_CAPTION = 25  # tokens
_ALIKE_ROUGE = 70
_HANDFUL = 8
_INPUTS_COMPARED = 500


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
