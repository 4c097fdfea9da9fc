import json
import shutil

import pytest


@pytest.fixture
def edited_shapes(shapes_folder, tmp_path):
    """A copy of the shapes, whose rows have gone through a function."""

    def make(edit, name="shapes"):
        folder = shutil.copytree(shapes_folder, tmp_path / name)
        rows = [edit(json.loads(line)) for line in (folder / "metadata.jsonl").read_text().splitlines()]
        (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows if row))
        return folder

    return make
