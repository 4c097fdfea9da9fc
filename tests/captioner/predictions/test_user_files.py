"""What the review page and `evaluate` ask of the one way of writing."""

import pytest

from captioner.predictions.outputs import sidecar_text, write_sidecar
from captioner.predictions.reading import write_predictions
from captioner.predictions.user_files import ChangedError, UserFile
from dataset_scripts.readers.marks import Mark


@pytest.mark.parametrize("write", [lambda file: file.append(b"x", 0), lambda file: file.replace(b"x"), UserFile.remove])
def test_no_write_goes_over_a_change(write, tmp_path):
    with UserFile(path := tmp_path / "log") as file:
        file.append(b"ours")
        path.write_bytes(b"a person's")
        with pytest.raises(ChangedError):
            write(file)
    assert [one.read_bytes() for one in tmp_path.iterdir()] == [b"a person's"]


def test_a_text_file_is_replaced_only_while_it_is_a_models_or_the_writers_own(tmp_path):
    path, picture = tmp_path / "a.txt", str(tmp_path / "a.png")
    assert write_sidecar(path, picture, ["a guess"], Mark.of("0" * 12, ["a guess"]), overwrite=False)
    assert write_sidecar(path, picture, ["typed"], None, overwrite=False)
    assert not write_sidecar(path, picture, [], None, overwrite=False, wrote=[sidecar_text(["typed earlier"])])
    assert path.read_text() == "typed\n"
    assert write_sidecar(path, picture, [], None, overwrite=False, wrote=[sidecar_text(["typed"])])
    assert not path.exists()


def test_predictions_keep_a_file_that_appeared_during_the_run(tmp_path):
    (path := tmp_path / "out.json").write_text("mine")
    with pytest.raises(FileExistsError):
        write_predictions(path, ["a"], ["a dog"], overwrite=False)
    assert path.read_text() == "mine"
