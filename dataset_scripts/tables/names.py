"""What people call their columns, splits and media files."""

import os
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

SPLITS = ("train", "validation", "test")
_SPLIT_SPELLINGS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("validation", "val", "valid", "validate", "dev", "development", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}

# The same as modeling_captioning.media.MEDIA_SUFFIXES (a test compares them), which cannot be had without torch.
MEDIA_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".gif", ".webp", ".avif", ".tif", ".tiff", ".bmp", ".jp2"}
    | {".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif"}
    | {".mp4", ".m4v", ".mov", ".3gp", ".avi", ".webm", ".mkv", ".mpg", ".mpeg", ".mts", ".m2ts"}
    | {".flv", ".wmv", ".ogv"}
)

_MEDIA_WORDS = "image|img|photo|picture|pic|video|clip|gif|media"
FILE_COLUMN = re.compile(
    rf"({_MEDIA_WORDS})s?|({_MEDIA_WORDS})?(file|filename|filepath|path)|({_MEDIA_WORDS})(name|src)|jpg|png"
)
ID_COLUMN = re.compile(rf"({_MEDIA_WORDS}|file)?(id|url)|name|key")
CAPTION_COLUMN = re.compile(
    rf"({_MEDIA_WORDS})?(caption|text|txt|comment|description|sentence|reference|alt|alttext|prompt|raw)s?(\d*)"
)
_BY_PRODUCT = re.compile(
    r"(^|[/\\])(@eaDir|@__thumb|@Recycle|@Recently-Snapshot|#recycle|#snapshot|\$RECYCLE\.BIN)[/\\]"
    r"|-(mask|cond)label\.png$"
)


def plain(name: str) -> str:
    """`Image Name`, `image_name` and `imageName` are one name."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def is_input_column(name: str) -> bool:
    """Whether it is a name for a column of files or of ids."""
    return bool(FILE_COLUMN.fullmatch(plain(name)) or ID_COLUMN.fullmatch(plain(name)))


def is_caption_column(name: str) -> bool:
    return bool(CAPTION_COLUMN.fullmatch(plain(name)))


@lru_cache(maxsize=256)
def split_named(spelling: str) -> str | None:
    return _SPLIT_SPELLINGS.get(plain(spelling).removesuffix("set"))


def split_within(name: str) -> str | None:
    """The one split that a name such as `Flickr_8k.devImages` or `captions_val2017` mentions."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    splits = {split for word in words if (split := split_named(word))}
    return splits.pop() if len(splits) == 1 else None


def split_among(folders: Iterable[str]) -> str | None:
    """That of the first folder which is named for a split."""
    return next(filter(None, map(split_named, folders)), None)


def without_media_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and f".{suffix.lower()}" in MEDIA_SUFFIXES else name


def has_media_suffix(name: str) -> bool:
    return without_media_suffix(name) != name


def is_media_name(cell: str) -> bool:
    """A link may end in a query, as `a.jpg?v=2` does."""
    return has_media_suffix(without_caption_number(cell)) or (
        is_link(cell) and has_media_suffix(cell.partition("?")[0])
    )


def is_by_product(path: str) -> bool:
    """Whether a program put it among the user's pictures: a NAS's thumbnail or deleted file, or a trainer's mask."""
    return bool(_BY_PRODUCT.search(path))


def without_caption_number(name: str) -> str:
    """`a.jpg#0` is `a.jpg`, in a token file that was saved as a table."""
    match = "#" in name and re.fullmatch(r"(.+?)(#[A-Za-z]+)?#\d+", name)
    return match[1] if match and has_media_suffix(match[1]) else name


def is_link(name: str) -> bool:
    return bool(re.match(r"(https?|file|s3|gs|azure-blob)://", name))


def base_name(name: str) -> str:
    return name.replace("\\", "/").rstrip("/").rpartition("/")[2]


def stem_of(name: str) -> str:
    """A file's path as any system would spell it, without its suffix."""
    return unicodedata.normalize("NFC", without_media_suffix(name.replace("\\", "/")))


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def absolute_path(path: str | os.PathLike[str]) -> Path:
    # Links are not resolved: media lies beside a link to the annotations, as in the Hub's cache.
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


def some(names: list[str], limit: int = 5) -> str:
    """The first few of a list, for a message."""
    shown = ", ".join(name if name.isprintable() and len(name) < 300 else repr(name[:300]) for name in names[:limit])
    return shown + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
