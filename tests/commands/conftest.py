import json
import shutil

import pytest

RECIPE = """
architecture: {embedding_size: 12, hidden_size: 16%s}
learning_rate: 1e-2
rl_learning_rate: 1e-2
xe_epochs: 2
rl_epochs: 2
batch_size: 16
"""


@pytest.fixture(scope="session")
def small(tmp_path_factory, tiny_backbone):
    """Flags that make a run take a moment."""
    folder = tmp_path_factory.mktemp("recipes")
    (folder / "lstm.yaml").write_text(RECIPE % "")
    (folder / "mlaic.yaml").write_text(RECIPE % ", attention_lstm_size: 14, attention_size: 10" + "model: mlaic")
    return lambda kind="lstm": ["--recipe", folder / f"{kind}.yaml", "--backbone", tiny_backbone]


@pytest.fixture
def edited_shapes(shapes_folder, tmp_path):
    """A copy of the shapes, whose rows have gone through a function."""

    def make(edit, name="shapes"):
        folder = shutil.copytree(shapes_folder, tmp_path / name)
        rows = [edit(json.loads(line)) for line in (folder / "metadata.jsonl").read_text().splitlines()]
        (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows if row))
        return folder

    return make
