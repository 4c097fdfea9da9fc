"""Who made the well-known data sets, for model cards."""

import re

from dataset_scripts.readers.items import Credit

_COCO = (
    "Lin et al., Microsoft COCO: Common Objects in Context, ECCV 2014. "
    "Chen et al., Microsoft COCO Captions: Data Collection and Evaluation Server, 2015."
)
COCO = Credit("MS COCO", _COCO, "Annotations: CC BY 4.0. Photos: their owners' terms.", "https://cocodataset.org")
TGIF = Credit(
    "TGIF",
    "Li et al., TGIF: A New Dataset and Benchmark on Animated GIF Description, CVPR 2016.",
    "For non-commercial research.",
    "https://github.com/raingo/TGIF-Release",
)
MSR_VTT = Credit(
    "MSR-VTT",
    "Xu, Mei, Yao and Rui, MSR-VTT: A Large Video Description Dataset for Bridging Video and Language, CVPR 2016.",
)
KARPATHY_SPLIT = (
    "Split: Karpathy and Fei-Fei, Deep Visual-Semantic Alignments for Generating Image Descriptions, CVPR 2015."
)
_BY_NAME = {
    "flickr8k": Credit(
        "Flickr8k",
        "Hodosh, Young and Hockenmaier, Framing Image Description as a Ranking Task: Data, Models and Evaluation "
        "Metrics, JAIR 2013.",
    ),
    "flickr30k": Credit(
        "Flickr30k",
        "Young, Lai, Hodosh and Hockenmaier, From Image Descriptions to Visual Denotations, TACL 2014.",
    ),
    "msvd": Credit("MSVD", "Chen and Dolan, Collecting Highly Parallel Data for Paraphrase Evaluation, ACL 2011."),
}


def credit_for(*names: str) -> Credit:
    """Only an exact name counts: `flickr8k-cn` has other authors."""
    known = (_BY_NAME.get(re.sub(r"[\W_]|(text|token\.txt|images)$", "", name.lower())) for name in names)
    return next(filter(None, known), Credit())
