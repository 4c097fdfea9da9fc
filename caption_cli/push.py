"""`captioner push`: uploads a model folder to the Hub."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, type=Path, metavar="FOLDER", help="what `captioner train` wrote")
    parser.add_argument("--hub-model-id", metavar="USER/NAME", help="the repository (default: the folder's name)")
    visibility = parser.add_mutually_exclusive_group()
    visibility.add_argument("--private", action="store_true", help="refuse a public repository, as is the default")
    visibility.add_argument("--public", action="store_true", help="let anyone read the model")
    parser.add_argument("--revision", metavar="BRANCH", help="the branch to push to, made if need be (default: main)")
    parser.add_argument("--commit-message", metavar="TEXT")


def run(args: argparse.Namespace) -> int:
    from captioner.pushing import push_folder

    repo_id = args.hub_model_id or args.model.resolve().name
    print(push_folder(args.model, repo_id, not args.public, args.revision, args.commit_message))
    return 0
