"""`captioner serve`: an HTTP API that captions pictures and clips."""

import argparse

from caption_cli.flags import add_flags, keywords
from caption_common.options import take
from captioner.web.options import ServeOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ServeOptions)


def run(args: argparse.Namespace) -> int:
    options = ServeOptions(**take(keywords(args), ServeOptions))
    from captioner.web.serving import serve

    serve(options, lambda url: print(url, flush=True))
    return 0
