"""The registry of formats. A file's content decides which of them reads it."""

from dataset_scripts.readers.caption_log import CaptionLog
from dataset_scripts.readers.coco import KarpathyJson, MsrVtt, OfficialCoco, VizWiz
from dataset_scripts.readers.format import AnnotationFile, Format, credit_for
from dataset_scripts.readers.items import Annotations
from dataset_scripts.readers.nested_tables import Chat, LabelStudio
from dataset_scripts.readers.rows import AnyTable
from dataset_scripts.readers.shards import Img2dataset, WebDataset
from dataset_scripts.readers.split_lists import apply_split_lists
from dataset_scripts.readers.token_files import MsvdCorpus, MsvdDescriptions, TgifTable, TokenFile, UnnumberedTokenFile

# The first that recognises a file reads it.
FORMATS: list[Format] = [
    CaptionLog(),
    KarpathyJson(),
    VizWiz(),
    OfficialCoco(),
    MsrVtt(),
    LabelStudio(),
    Img2dataset(),
    WebDataset(),
    Chat(),
    TokenFile(),
    TgifTable(),
    MsvdCorpus(),
    MsvdDescriptions(),
    UnnumberedTokenFile(),
    AnyTable(),
]


def register_format(format_class: type[Format]) -> None:
    """Makes `load_captions` and every call that reads data know a format. It is asked before the built-in ones.

    Example:
        >>> register_format(ArrowLines)
        >>> load_captions("captions.arrows")
    """
    if not (isinstance(format_class, type) and issubclass(format_class, Format) and hasattr(format_class, "name")):
        raise ValueError(f"{format_class!r} is not a subclass of captioner.Format with a name.")
    FORMATS.insert(0, format_class())


def format_of(file: AnnotationFile) -> Format:
    return next(known for known in FORMATS if known.recognises(file))


def read_file(file: AnnotationFile) -> Annotations:
    path, options = file.path, file.options
    part = format_of(file).read(file)
    if not any(item.split for item in part.items) and options.split_column != "none":
        apply_split_lists(part, path, options.encoding)
    if not part.credit.name:
        part.credit = credit_for(path.name, path.parent.name)
    return part
