"""Captions as the descriptions of XMP sidecars. The picture itself is never touched."""

import os
from collections.abc import Container
from pathlib import Path

from captioner.predictions.user_files import UserFile, is_free
from dataset_scripts.readers.marks import Mark
from dataset_scripts.readers.photo_metadata import Metadata, metadata_of, read_packet, xmp_names
from dataset_scripts.readers.xmp import Packet
from modeling_captioning.media_streams import is_url

_LONGEST_ALT_TEXT = 250  # The standard's limit.
_DESCRIPTIONS = ("description", "exif_description")


class _Present:
    """The names in a folder, as they are now: a person may describe a picture during the run."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __contains__(self, name: object) -> bool:
        return os.path.isfile(self._folder / str(name))  # noqa: PTH113 (raises for no name)


class XmpSidecars:
    """A picture that has a description keeps it, unless that is to be overwritten."""

    def __init__(self, inputs: list[str], overwrite: bool, adobe_names: bool) -> None:
        self._overwrite, self._adobe_names = overwrite, adobe_names
        owners: dict[Path, str] = {}
        for file in inputs:
            if is_url(file) or Path(file).is_dir():
                raise ValueError(f"{file}: only a file can have an XMP sidecar; use --output instead of --xmp")
            if (owner := owners.setdefault(self._path(file).absolute(), file)) != file:
                raise ValueError(
                    f"{file}: its sidecar, {self._path(file)}, is also that of {owner}; rename one of them"
                )

    def _path(self, file: str) -> Path:
        """The one that it has, so that it never gets two."""
        media = Path(file)
        names, present = xmp_names(media.name), _Present(media.parent)
        usual = media.with_suffix(".xmp").name if self._adobe_names else names[0]
        return media.with_name(next((name for name in names if name in present), usual))

    @staticmethod
    def _found(file: str) -> Metadata:
        return metadata_of(Path(file), _Present(Path(file).parent))

    def has(self, file: str) -> bool:
        try:
            return not self._overwrite and not all(map(is_free, self._found(file).texts(*_DESCRIPTIONS)))
        except ValueError:  # Writing names the fault, and the other files go on.
            return False

    def write(self, file: str, caption: str, model: str | None, wrote: Container[str] = ()) -> bool:
        """False if a person's description is there, and stays. With no `model`, a person wrote the caption."""
        with UserFile(path := self._path(file)) as sidecar:
            found = self._found(file)

            def are_free(*fields: str) -> bool:
                return all(is_free(text, found.marks, wrote) for text in found.texts(*fields))

            if not (self._overwrite or are_free(*_DESCRIPTIONS)):
                return False
            # Photo managers read a sidecar in place of the picture's own XMP, with its rating and keywords.
            packet = read_packet(path) if sidecar.content.strip() else found.own_packet or Packet.parse(b"")
            packet.set_text("description", caption)
            if found.has_exif_description or packet.text("exif_description"):  # Immich would show that instead.
                packet.set_text("exif_description", caption)
            if len(caption) <= _LONGEST_ALT_TEXT and (self._overwrite or are_free("alt_text")):
                packet.set_text("alt_text", caption)
            elif packet.text("alt_text") and are_free("alt_text"):  # It would lose its mark.
                packet.set_text("alt_text", "")
            if model or packet.text("mark"):
                packet.set_text("mark", str(Mark.of(model, [caption])) if model else "")
            sidecar.replace(packet.to_bytes())
        return True
