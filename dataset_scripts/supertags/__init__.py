"""CCG supertags for captions, from the bundled tagger or from a parser's output. See docs/mlaic.md."""

from dataset_scripts.supertags.captions import add_supertags

__all__ = ["add_supertags"]
