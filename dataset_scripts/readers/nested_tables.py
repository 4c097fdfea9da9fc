"""Tables whose captions lie deep in each row: chats, and Label Studio's tasks."""

import base64
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from dataset_scripts.readers.coco import explained
from dataset_scripts.readers.columns import NoCaptionsError, matching, only_one
from dataset_scripts.readers.format import AnnotationFile, Format
from dataset_scripts.readers.items import Annotations, ReadOptions
from dataset_scripts.readers.rows import read_rows
from dataset_scripts.tables.arrow import stored_media
from dataset_scripts.tables.names import CAPTION_COLUMN, FILE_COLUMN, plain, some
from dataset_scripts.tables.reading import binary_format
from dataset_scripts.tables.table import Table, as_list, cell_text, from_records, sample
from dataset_scripts.tables.text_files import is_json

logger = logging.getLogger(__name__)

_TURN_COLUMNS = ("conversations", "conversation", "messages", "prompt", "completion")
_ASSISTANTS = ("gpt", "assistant", "model", "bot", "chatgpt")
_MEDIA_KEYS = ("image", "image_url", "video", "video_url", "path", "url")
_PLACEHOLDER = re.compile(r"<(?:image|video)>|<img>(.*?)</img>")


class Chat(Format):
    """Conversations as LLaVA, ShareGPT and TRL lay them out. The assistant's answer is the caption."""

    name = "chat"
    outranks_tables = False

    def recognises(self, file: AnnotationFile) -> bool:
        has_turns = is_json(file.start) and re.search(r'"(from|role)"\s*:', file.start)
        return bool(has_turns or binary_format(file.path) == "Parquet") and is_chat(file.table, file.options)

    def read(self, file: AnnotationFile) -> Annotations:
        return read_chats(file.table, file.options, file.path.parent)


def is_chat(table: Table, options: ReadOptions) -> bool:
    """A column of captions beside the conversation wins, unless the conversation is named."""
    turns = _turn_columns(table)
    if options.caption_columns:
        return bool(turns) and {*map(plain, options.caption_columns)} <= {*map(plain, turns)}
    return bool(turns) and not any("caption" in plain(name) for name in matching(table.columns, CAPTION_COLUMN))


def read_chats(table: Table, options: ReadOptions, folder: Path) -> Annotations:
    turn_columns = _turn_columns(table)
    given = options.file_column
    file_columns = matching(table.columns, re.compile(re.escape(plain(given))) if given else FILE_COLUMN)
    rows, places, questions = [], [], set()
    for index, row in enumerate(table.rows):
        try:
            files, question, answers = _conversation([turn for name in turn_columns for turn in row.get(name) or []])
        except (TypeError, AttributeError, ValueError) as error:
            raise ValueError(f"{table.where(index)}: its turns cannot be read ({error}). Export it again.") from None
        if len(answers) > 1 and options.chat_turns is None:
            raise ValueError(
                f"{table.where(index)}: the assistant answers {len(answers)} times. Say which answers are captions, "
                "with --chat-turns first or --chat-turns all."
            )
        if files := next((row[name] for name in file_columns if row.get(name)), files):
            captions = answers if options.chat_turns == "all" else answers[:1]
            rows.append({**row, "media": files, "answers": captions})
            places.append(table.places[index])
            questions.add(question)
    if not rows:
        raise ValueError(
            f"{table.source}: no conversation names a picture or clip. Name the column with --file-column."
        )
    if left_out := len(table.rows) - len(rows):
        logger.warning("%s: left out %d conversations that have no picture or clip.", table.source, left_out)
    logger.log(
        logging.INFO if len(questions) == 1 else logging.WARNING,
        "%s: taking as captions the assistant's answers to %s.",
        *(table.source, some([f"{question!r:.80}" for question in sorted(questions)], 3)),
    )
    kept = [name for name in table.columns if name not in (*turn_columns, *file_columns, "media", "answers")]
    answers_table = replace(table, columns=["media", "answers", *kept], rows=rows, places=places)
    part = read_rows(answers_table, replace(options, file_column="media", caption_column="answers"), folder)
    columns = part.columns | {"file": file_columns or turn_columns, "captions": turn_columns}
    return replace(part, format=f"chat in {table.format}", columns=columns)


def _turn_columns(table: Table) -> list[str]:
    def is_turns(cell: Any) -> bool:
        return isinstance(cell, list) and isinstance(cell[0], dict) and bool(cell[0].keys() & {"from", "role"})

    return [name for name in _TURN_COLUMNS if name in table.columns and any(map(is_turns, sample(table, name)))]


def _conversation(turns: list[dict]) -> tuple[list[Any], str, list[str]]:
    """The media that the turns name, the first question, and the answers."""
    files = []
    questions: list[str] = []
    answers: list[str] = []
    for turn in turns:
        speaker = str(turn.get("from") or turn.get("role")).lower()
        content = turn.get("value") or turn.get("content") or ""
        texts = []
        for part in as_list(content):
            if isinstance(part, dict) and not part.get("text"):
                files += [_media(part[key]) for key in _MEDIA_KEYS if part.get(key)][:1]
            else:
                texts.append(cell_text(part["text"] if isinstance(part, dict) else part))
        text = "\n".join(texts)
        files += filter(None, _PLACEHOLDER.findall(text))
        text = _PLACEHOLDER.sub("", text).strip()
        if text and speaker in _ASSISTANTS:
            answers.append(text)
        elif text and speaker != "system":
            questions.append(text)
    return files, next(iter(questions), ""), answers


def _media(named: Any) -> Any:
    if isinstance(named, dict):
        if named.get("bytes"):
            return stored_media(named["bytes"], named.get("path") or "")
        named = named.get("url") or named.get("path")
    if isinstance(named, str) and named.startswith("data:"):
        return stored_media(base64.b64decode(named.partition(",")[2]), "")
    return named


class LabelStudio(Format):
    """The full JSON export. Its CSV and JSON-MIN exports are ordinary tables."""

    name = "Label Studio export"
    outranks_tables = False

    def recognises(self, file: AnnotationFile) -> bool:
        task = file.document[0] if isinstance(file.document, list) and file.document else None
        return isinstance(task, dict) and isinstance(task.get("data"), dict) and "annotations" in task

    def read(self, file: AnnotationFile) -> Annotations:
        """A task's drafts and predictions are not read: nobody has accepted them."""
        rows, skipped = [], 0
        with explained(file.path, self.name):
            for task in file.document:
                annotations = task["annotations"] or []
                submitted = [one for one in annotations if not one.get("was_cancelled")]
                skipped += len(annotations) - len(submitted)
                rows.append((task["data"], _texts_by_field(submitted)))
        fields = dict.fromkeys(name for _, texts in rows for name in texts)
        if skipped:
            logger.warning("%s: left out %d annotations that were skipped.", file.path, skipped)
        if not fields and not file.options.caption_columns:
            raise NoCaptionsError(f"{file.path} holds no submitted text. Captions need a TextArea in the project.")
        # A task's data may hold, under a field's name, the text that the field started with.
        records = [data | fields | texts for data, texts in rows]
        table = from_records(str(file.path), self.name, enumerate(records, start=1), "task")
        chosen = file.options.caption_column or only_one(table, list(fields), "captions", "--caption-column")
        return read_rows(table, replace(file.options, caption_column=chosen), file.path.parent)


def _texts_by_field(annotations: list[dict]) -> dict[str, list[str]]:
    texts: dict[str, list[str]] = {}
    for annotation in annotations:
        for result in annotation.get("result") or []:
            # Text with a place belongs to a region of the picture.
            if result.get("type") == "textarea" and result["value"].keys() == {"text"}:
                texts.setdefault(result["from_name"], []).extend(as_list(result["value"]["text"]))
    return texts
