"""Descriptions where photo managers keep them: in XMP, IPTC and EXIF, and in Google Takeout's JSON files.

A photo's description and its alt text are both captions, unless `--caption-column description` or `alt_text` chooses
one. Each comes from the first place that has it: an XMP sidecar, Google Takeout's JSON file, and then the XMP, IPTC and
EXIF inside the picture. Text that a camera wrote is no caption, and video files are not read. Of over 10,000 files with
no sidecar, 2,000 are opened first, and the rest only if those hold a description or you name the column.
"""

import logging
import os
import re
import warnings
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from xml.parsers.expat import ExpatError

from defusedxml import DefusedXmlException, minidom
from PIL import ExifTags, Image, IptcImagePlugin

from dataset_scripts.readers.items import Annotations, Item, ReadOptions
from dataset_scripts.readers.marks import Mark, report_marked
from dataset_scripts.tables.editing import NOT_IN_XML
from dataset_scripts.tables.names import plain, without_media_suffix
from dataset_scripts.tables.table import checked_caption, errors_at
from dataset_scripts.tables.text_files import encoding_of, parse_json, read_text

logger = logging.getLogger(__name__)

MAX_PACKET_BYTES = 50_000_000
_RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
_OURS = "urn:captioner:xmp:1/"
# The usual prefix, the namespace and the name of each.
_XMP_FIELDS = {
    "description": ("dc", "http://purl.org/dc/elements/1.1/", "description"),
    "alt_text": ("Iptc4xmpCore", "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/", "AltTextAccessibility"),
    "exif_description": ("tiff", "http://ns.adobe.com/tiff/1.0/", "ImageDescription"),
    "mark": ("captioner", _OURS, "ModelMark"),
}
_WHITE_SPACE = {code: f"&#{code};" for code in b"\t\n\r"}
_EMPTY = f'<x:xmpmeta xmlns:x="adobe:ns:meta/">\n <rdf:RDF xmlns:rdf="{_RDF}">\n </rdf:RDF>\n</x:xmpmeta>'.encode()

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


class Packet:
    """XMP, with the fields of the IPTC Photo Metadata Standard. Whatever else it holds stays as it is."""

    def __init__(self, document: Any) -> None:
        self._document, self._root = document, document.getElementsByTagNameNS(_RDF, "RDF")[0]

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """Raises an error without a place; the caller adds it."""
        is_wide = content[:2] in (b"\xff\xfe", b"\xfe\xff")
        try:
            return cls(minidom.parseString((content if is_wide else content.strip(b"\0 \t\r\n")) or _EMPTY))  # type: ignore[arg-type]
        except (ExpatError, DefusedXmlException, IndexError, RecursionError) as error:
            raise ValueError(f"it is not valid XMP ({error})") from None

    def text(self, field: str) -> str:
        """In the default language, or else the first."""
        node = self._property(field)
        if node is None or node.nodeType == node.ATTRIBUTE_NODE:
            return node.value.strip() if node else ""
        versions = node.getElementsByTagNameNS(_RDF, "li")
        holder = next(filter(_is_default, versions), versions[0] if versions else node)
        return _text_of(holder)

    def mark(self) -> Mark | None:
        return Mark.parse(self.text("mark"))

    def set_text(self, field: str, text: str) -> None:
        """Versions in other languages stay, but for one that repeated the default."""
        node, old = self._property(field), self.text(field)
        versions = node.getElementsByTagNameNS(_RDF, "li") if node and node.nodeType == node.ELEMENT_NODE else []
        if versions:
            holders = [one for one in versions if _is_default(one) or _text_of(one) == old]
        elif field == "mark":
            holders = [self._new_property(field, node)]
        else:
            languages = self._child(self._new_property(field, node), _RDF, "rdf:Alt")
            holders = [self._child(languages, _RDF, "rdf:li")]
            holders[0].setAttribute("xml:lang", "x-default")
        for holder in holders:
            for child in list(holder.childNodes):
                holder.removeChild(child)
            holder.appendChild(self._document.createTextNode(NOT_IN_XML.sub(" ", text)))

    def to_bytes(self) -> bytes:
        text = "\n".join(node.toxml() for node in self._document.childNodes)
        # minidom leaves line breaks and tabs bare in attributes, where any reader takes them for spaces.
        return re.sub(r"<\w[^>]*>", lambda tag: tag[0].translate(_WHITE_SPACE), text).encode() + b"\n"

    def _subjects(self) -> list[Any]:
        """Only those at the top describe the picture. Deeper ones describe its faces, regions or ingredients."""
        return [node for node in self._root.childNodes if node.nodeType == node.ELEMENT_NODE]

    def _property(self, field: str) -> Any:
        _, namespace, name = _XMP_FIELDS[field]
        for subject in self._subjects():
            for node in (*subject.attributes.values(), *subject.childNodes):
                if (node.namespaceURI, node.localName) == (namespace, name):
                    return node
        return None

    def _new_property(self, field: str, old: Any) -> Any:
        if old is not None and old.nodeType == old.ATTRIBUTE_NODE:
            old.ownerElement.removeAttributeNode(old)
        elif old is not None:
            old.parentNode.removeChild(old)
        prefix, namespace, name = _XMP_FIELDS[field]
        about = next((subject.getAttributeNS(_RDF, "about") for subject in self._subjects()), "")
        subject = self._child(self._root, _RDF, "rdf:Description")
        self._root.appendChild(self._document.createTextNode("\n "))
        declared = {} if self._root.prefix == "rdf" else {"xmlns:rdf": _RDF}
        for attribute, value in {**declared, f"xmlns:{prefix}": namespace}.items():
            subject.setAttribute(attribute, value)
        subject.setAttributeNS(_RDF, "rdf:about", about)
        return self._child(subject, namespace, f"{prefix}:{name}")

    def _child(self, parent: Any, namespace: str, name: str) -> Any:
        return parent.appendChild(self._document.createElementNS(namespace, name))


def _is_default(version: Any) -> bool:
    return version.getAttribute("xml:lang").lower() == "x-default"


def _text_of(element: Any) -> str:
    texts = (node.data for node in element.childNodes if node.nodeType in (node.TEXT_NODE, node.CDATA_SECTION_NODE))
    values = element.getElementsByTagNameNS(_RDF, "value")  # Where a text has qualifiers.
    return _text_of(values[0]) if values else "".join(texts).strip()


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


def read_photo_metadata(folder: Path, items: list[Item], options: ReadOptions) -> Annotations | None:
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
        item.captions = list(dict.fromkeys(found.texts[name] for name in asked or FIELDS if name in found.texts))
        item.set_apart(found.is_by_model)
    if not (count := sum(bool(item.captions or item.model_captions) for item in items)):
        return None
    if len(asked) < len(options.caption_columns):
        raise ValueError(f"{folder} has its captions in photo metadata, where --caption-column is one of {FIELDS}.")
    logger.info("%s: reading the descriptions in the metadata of %d of its %d files.", folder, count, len(items))
    report_marked(folder, sum(len(item.model_captions) for item in items))
    return Annotations(str(folder), "photo metadata", folder, items, {"captions": asked} if asked else {})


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
                with errors_at(file):
                    found.texts.setdefault(name, checked_caption(text))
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
    with errors_at(path):
        return _in_packet(packet)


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
