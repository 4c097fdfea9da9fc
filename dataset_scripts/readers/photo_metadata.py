"""Descriptions where photo managers keep them: in XMP, IPTC and EXIF, and in Google Takeout's JSON files."""

import logging
import os
import re
import warnings
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from PIL import ExifTags, Image, IptcImagePlugin

from dataset_scripts.readers.items import Item, Part, ReadOptions
from dataset_scripts.readers.marks import Mark, report_marked
from dataset_scripts.readers.xmp import MAX_PACKET_BYTES, Packet
from dataset_scripts.tables.json_files import parse_json
from dataset_scripts.tables.names import plain, without_media_suffix
from dataset_scripts.tables.table import checked_caption
from dataset_scripts.tables.text_files import encoding_of, read_text

logger = logging.getLogger(__name__)

FIELDS = ("description", "alt_text")
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF")
_ALL_OPENED, _SAMPLED = 10_000, 2000  # Opening 100,000 photos takes a minute.
_IPTC_CAPTION = (2, 120)
_TAKEOUT_ENDING, _TAKEOUT_LENGTH = ".supplemental-metadata", 46
# What firmware writes into EXIF, to the letter.
_CAMERA_SIGNATURE = re.compile(
    r"(OLYMPUS|(KONICA )?MINOLTA|SANYO) DIGITAL CAMERA|SONY DSC|SAMSUNG (CSC|DIGITAL CAMERA)|Exif_JPEG_\w+"
    r"|DCIM\\\d{3}[A-Z]{5}\S*|default|cof|dav|mde|sdr|rbt|rpt|ptr|fbt|rhdr|hdrpl|oznor"
)
# A guess at what cameras and editors write unasked. It keeps a text out of training, and decides nothing else.
_BOILERPLATE = re.compile(
    r"(\w+ ){0,2}digital (still )?(camera|image)|sony dsc|(samsung|casio|digital) \w*cam\w*|samsung csc|<[^<>]*>"
    r"|default|untitled|screenshot|my beautiful picture|camera|image|picture|photo|jpeg|exif_jpeg\w*|dcim[\\/].*"
    r"|(created|processed|edited) with (the )?(gimp|vsco|snapseed|moldiv)\b.*|lead technologies.*|[\d\W_]*"
    r"|(img|dscn?|dscf|dji|pxl|gopr|p)[_-]?\d{3}[\w.-]*"
    r"|cof|dav|mde|sdr|rbt|rpt|ptr|nor|fbt|dig|rhdr|hdrpl|smart|soft|vivid?|(oz|bst|bty|edf|edh)(nor|edf)?\w{0,2}",
    re.IGNORECASE,
)


@dataclass
class Descriptions:
    texts: dict[str, str] = field(default_factory=dict)  # By field.
    mark: Mark | None = None

    def is_by_model(self, text: str) -> bool:
        return bool(self.mark and self.mark.covers(text))


@dataclass
class Metadata:
    """All that describes one picture, with no guess at who wrote it."""

    sources: list[Descriptions] = field(default_factory=list)  # The first wins.
    own_packet: Packet | None = None
    camera: tuple[str, ...] = ()
    has_exif_description: bool = False

    @property
    def marks(self) -> list[Mark]:
        return [source.mark for source in self.sources if source.mark]

    def texts(self, *fields: str) -> list[str]:
        return [source.texts.get(name, "") for source in self.sources for name in fields]


def read_photo_metadata(folder: Path, items: list[Item], options: ReadOptions) -> Part | None:
    """Gives the `items` their captions. None if no picture has a description."""
    asked = [name for name in FIELDS if plain(name) in map(plain, options.caption_columns)]
    listings = {place: set(os.listdir(place)) for place in {os.path.dirname(item.file) for item in items}}  # noqa: PTH120, PTH208
    if len(items) > _ALL_OPENED and not asked and not _seems_described(items, listings):
        logger.info(
            "%s: %s of its files were opened, and none holds a description. --caption-column description opens all.",
            *(folder, f"{_SAMPLED:,}"),
        )
        return None
    for item in items:
        file = Path(item.file)
        found = descriptions_of(file, listings[str(file.parent)])
        texts = list(dict.fromkeys(found.texts[name] for name in asked or FIELDS if name in found.texts))
        item.captions = [text for text in texts if not found.is_by_model(text)]
        item.model_captions = [text for text in texts if found.is_by_model(text)]
    if not (count := sum(bool(item.captions or item.model_captions) for item in items)):
        return None
    if len(asked) < len(options.caption_columns):
        raise ValueError(f"{folder} has its captions in photo metadata, where --caption-column is one of {FIELDS}.")
    logger.info("%s: reading the descriptions in the metadata of %d of its %d files.", folder, count, len(items))
    report_marked(folder, sum(len(item.model_captions) for item in items))
    return Part(str(folder), "photo metadata", folder, items, {"captions": asked} if asked else {})


def _seems_described(items: list[Item], listings: dict[str, set[str]]) -> bool:
    has_sidecars = any(name.lower().endswith((".xmp", ".json")) for names in listings.values() for name in names)
    sample = (items[place * len(items) // _SAMPLED] for place in range(_SAMPLED))
    return has_sidecars or any(descriptions_of(Path(item.file), ()).texts for item in sample)


def metadata_of(file: Path, names: Container[str]) -> Metadata:
    """`names` are those in its folder. For each field, a file beside the picture wins over what is in it."""
    found = _embedded(file)
    sidecars = [_in_sidecar(file.with_name(name)) for name in xmp_names(file.name) if name in names]
    takeouts = [_in_takeout(file.with_name(name)) for name in takeout_names(file.name) if name in names]
    found.sources = sidecars + takeouts[:1] + found.sources
    return found


def descriptions_of(file: Path, names: Container[str]) -> Descriptions:
    """Those that are worth learning from."""
    metadata = metadata_of(file, names)
    found, no_captions = Descriptions(), {plain(file.name), plain(file.stem), *metadata.camera}
    for source in metadata.sources:
        found.mark = found.mark or source.mark
        for name, text in source.texts.items():
            text = " ".join(text.replace("\0", " ").split())
            if found.is_by_model(text) or not (_BOILERPLATE.fullmatch(text) or plain(text) in no_captions):
                try:
                    found.texts.setdefault(name, checked_caption(text))
                except ValueError as error:
                    raise ValueError(f"{file}: {error}.") from None
    return found


def xmp_names(name: str) -> list[str]:
    """As digiKam, darktable and Immich name a sidecar, and then as Adobe's programs do."""
    return [stem + suffix for stem in dict.fromkeys((name, without_media_suffix(name))) for suffix in (".xmp", ".XMP")]


def takeout_names(name: str) -> list[str]:
    """Takeout cuts long names short, and moves the `(1)` of a repeated name behind the extension."""
    readings = [(name, "")]
    if repeated := re.fullmatch(r"(.*)(\(\d+\))(\.\w+)", name):
        readings.append((repeated[1] + repeated[3], repeated[2]))
    names = []
    for original, number in readings:
        whole = original + _TAKEOUT_ENDING
        lengths = range(len(whole), min(len(original), _TAKEOUT_LENGTH) - 1, -1)
        names += [f"{whole[:length]}{number}.json" for length in lengths]
    return names


def read_packet(path: Path) -> Packet:
    try:
        if path.stat().st_size > MAX_PACKET_BYTES:
            raise ValueError(f"it is over the limit of {MAX_PACKET_BYTES:,} bytes")
        return Packet.parse(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: {error}. Mend or remove it.") from None


def _in_packet(packet: Packet) -> Descriptions:
    return Descriptions({name: packet.text(name) for name in (*FIELDS, "exif_description")}, packet.mark())


def _in_sidecar(path: Path) -> Descriptions:
    packet = read_packet(path)
    try:
        return _in_packet(packet)
    except ValueError as error:
        raise ValueError(f"{path}: {error}.") from None


def _in_takeout(path: Path) -> Descriptions:
    content = parse_json(read_text(path), path)
    text = content.get("description") if isinstance(content, dict) else None
    return Descriptions({"description": text} if isinstance(text, str) else {})


def _embedded(file: Path) -> Metadata:
    """XMP, IPTC and EXIF, in that order. A broken picture is named where it is decoded."""
    found = Metadata()
    if file.suffix.lower() in (".heic", ".heif"):
        with suppress(ImportError):
            import pillow_heif

            pillow_heif.register_heif_opener()
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    with suppress(Exception), warnings.catch_warnings(action="ignore"), Image.open(file, formats=formats) as picture:
        with suppress(ValueError):
            if picture.info.get("xmp"):
                found.own_packet = Packet.parse(picture.info["xmp"])
                found.sources.append(_in_packet(found.own_packet))
        with suppress(Exception):  # Pillow reports damage with exceptions of many kinds.
            caption = (IptcImagePlugin.getiptcinfo(picture) or {}).get(_IPTC_CAPTION, b"")
            text = _decoded(caption[0] if isinstance(caption, list) else caption)
            found.sources.append(Descriptions({"description": text}))
        exif = Image.Image.getexif(picture)  # A PNG's own method would decode its pixels.
        make, model = (str(exif.get(tag, "")) for tag in (ExifTags.Base.Make, ExifTags.Base.Model))
        found.camera = (plain(make), plain(model), plain(make + model))
        stored = exif.get(ExifTags.Base.ImageDescription, "")
        found.has_exif_description = bool(stored)  # Even a run of spaces hides a sidecar's description in Immich.
        text = _decoded(stored if isinstance(stored, bytes) else stored.encode("latin-1"))
        # The picture keeps it in any case, and a sidecar may be put in front of it.
        if not (_CAMERA_SIGNATURE.fullmatch(text) or text in (make, model, f"{make} {model}")):
            found.sources.append(Descriptions({"description": text}))
    return found


def _decoded(data: bytes) -> str:
    data = data.rstrip(b"\0 ")
    return data.decode("ascii" if data.isascii() else encoding_of(data), "replace")
