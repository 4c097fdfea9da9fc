"""The flags that name a data set and say how to read it."""

import argparse
from dataclasses import fields
from typing import Any

from dataset_scripts.items import ReadOptions


def add_data_arguments(parser: argparse.ArgumentParser, flag: str = "--data", required: bool = True) -> None:
    """Whatever `flag` is, the source is stored as `args.data`."""
    parser.add_argument(
        flag, dest="data", required=required, metavar="SOURCE", help="a folder, an annotation file or a Hub data set id"
    )
    add = parser.add_argument_group("reading the data", "All are detected unless given.").add_argument
    add("--media", metavar="FOLDER", help="where the pictures or clips are (default: beside the annotations)")
    add("--file-column", metavar="NAME", help="the column of file names, ids or embedded media")
    add("--caption-column", metavar="NAME", action="append", help="the column of captions; repeat for several")
    add("--split-column", metavar="NAME", help="the column of splits, or 'none' to ignore it")
    add("--group-column", metavar="NAME", help="items that share a value here are held out together (default: none)")
    add("--objects-column", metavar="NAME", help="the column of object labels, or 'none' to ignore it")
    add(
        "--instances",
        metavar="PATH",
        action="append",
        help="a COCO instances file, their folder, or 'none'; repeatable",
    )
    add("--coco-year", metavar="YEAR", type=int, help="the official COCO release to read, if a folder holds several")
    add("--encoding", metavar="NAME", help="the encoding of text files, such as cp1251")
    add("--sheet", metavar="NAME", help="the sheet of a workbook")
    add("--data-config", metavar="NAME", help="the subset of a Hub data set")


def data_options(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, as keyword arguments for `load_captions` and `read_annotations`."""
    return {
        field.name: value for field in fields(ReadOptions) if (value := getattr(args, field.name, None)) is not None
    }
