"""The review page's routes for many inputs at once: training, find and replace, and saving."""

from typing import Any, Literal

from fastapi import FastAPI, Response

from captioner.web import review_replacing, review_saving
from captioner.web.review_answers import Answers, StaleAnswerError
from captioner.web.review_replacing import Replacement
from captioner.web.review_training import Training
from dataset_scripts.readers.items import ReadOptions

_PREVIEWED = 50


def add_tools(app: FastAPI, answers: Answers, training: Training | None, read_options: ReadOptions) -> None:
    @app.post("/api/training/{action}")
    def train(action: Literal["start", "resume", "stop"]) -> dict[str, Any]:
        if training is None:
            raise ValueError("This review cannot train.")
        training.stop() if action == "stop" else training.start(resume=action == "resume")
        return {}

    @app.post("/api/replace/preview")
    def preview(asked: Replacement) -> dict[str, Any]:
        changes = list(review_replacing.changes_of(answers, asked))
        shown = [
            {
                "id": answers.items[change.item].id,
                "before": [caption.text for caption in change.notes["before"] if caption not in change.captions],
                "after": [caption.text for caption in change.captions if caption not in change.notes["before"]],
            }
            for change in changes[:_PREVIEWED]
        ]
        return {"count": len(changes), "changes": shown, "digest": review_replacing.digest_of(changes)}

    @app.post("/api/replace")
    def replace(asked: Replacement, previewed: str) -> dict[str, int]:
        """Makes exactly the changes of the preview with that digest, and so makes them once."""
        changes = list(review_replacing.changes_of(answers, asked))
        if review_replacing.digest_of(changes) != previewed:
            raise StaleAnswerError
        answers.save_all(changes)
        return {"count": len(changes)}

    @app.post("/api/replace/undo")
    def undo() -> dict[str, int]:
        return review_replacing.undo(answers)

    @app.get("/captions.csv")
    def table() -> Response:
        headers = {"Content-Disposition": 'attachment; filename="captions.csv"'}
        return Response(review_saving.as_table(answers), media_type="text/csv", headers=headers)

    @app.post("/api/save/{kind}")
    def save(kind: Literal["text", "xmp"], overwrite: bool = False) -> dict[str, int]:
        if kind == "xmp":
            return review_saving.as_xmp(answers, overwrite)
        return review_saving.as_text_files(answers, overwrite, read_options)
