"""The review page and the captioning server. Their options are here, apart from their code, so that --help is quick."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from caption_common.options import option
from captioner.predictions.pipelines import CONFIDENCE_HELP, ModelOptions


@dataclass(kw_only=True)
class ReviewOptions(ModelOptions):
    output: Path | None = option(None, "where the answers go (default: NAME.review.jsonl, in this folder)", "FILE")
    port: int | None = option(None, "default: 8765, or any free one", "N", least=0)


@dataclass(kw_only=True)
class ServeOptions(ModelOptions):
    host: str = option("127.0.0.1", "the address to listen on; 0.0.0.0 opens it to those with the token", "ADDRESS")
    port: int | None = option(None, "default: 8000, or any free one", "N", least=0)
    token: str | None = option(
        None, "what requests must carry (default: CAPTIONER_TOKEN, or else off loopback a new one)", "TEXT"
    )
    no_token: bool = option(False, "off loopback too, ask for none: a gateway in front checks who may ask")
    public_url: str | None = option(None, "behind a proxy, the address that people use", "URL")
    confidence: bool = option(False, CONFIDENCE_HELP)
    max_megabytes: float = option(32.0, "the largest upload", "N", least=0.001)
    max_queue: int = option(64, "requests that may wait at once", "N", least=1)

    def __post_init__(self) -> None:
        if self.no_token and self.token is not None:
            raise ValueError("--token and --no-token are both given. Keep one.")
        if self.public_url is not None and not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./~-]*)?", self.public_url):
            raise ValueError("--public-url must be an address such as https://example.com/captioner/.")
        if self.token is None and not self.no_token:
            self.token = os.environ.get("CAPTIONER_TOKEN") or None
        if self.token is not None and not re.fullmatch("[!-~]+", self.token):
            raise ValueError("The token must be ASCII letters, digits or signs. Correct --token or CAPTIONER_TOKEN.")
