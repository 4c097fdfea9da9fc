"""The description and the alt text of an XMP packet, in the fields of the IPTC Photo Metadata Standard."""

import re
from typing import Any, Self
from xml.parsers.expat import ExpatError

from defusedxml import DefusedXmlException, minidom

from dataset_scripts.readers.marks import Mark
from dataset_scripts.tables.editing import NOT_IN_XML

MAX_PACKET_BYTES = 50_000_000
_RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
_OURS = "urn:captioner:xmp:1/"
# The usual prefix, the namespace and the name of each.
_FIELDS = {
    "description": ("dc", "http://purl.org/dc/elements/1.1/", "description"),
    "alt_text": ("Iptc4xmpCore", "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/", "AltTextAccessibility"),
    "exif_description": ("tiff", "http://ns.adobe.com/tiff/1.0/", "ImageDescription"),
    "mark": ("captioner", _OURS, "ModelMark"),
}
_WHITE_SPACE = {code: f"&#{code};" for code in b"\t\n\r"}
_EMPTY = f'<x:xmpmeta xmlns:x="adobe:ns:meta/">\n <rdf:RDF xmlns:rdf="{_RDF}">\n </rdf:RDF>\n</x:xmpmeta>'.encode()


class Packet:
    """Whatever else it holds stays as it is."""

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
        else:
            node = self._new_property(field, node)
            holders = [node if field == "mark" else self._child(self._child(node, _RDF, "rdf:Alt"), _RDF, "rdf:li")]
            if field != "mark":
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
        _, namespace, name = _FIELDS[field]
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
        prefix, namespace, name = _FIELDS[field]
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
