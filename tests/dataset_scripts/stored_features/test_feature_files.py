"""Each way of storing features gives the arrays that were stored."""

import base64
import json
import pickle

import datasets
import h5py
import numpy as np
import pandas
import pytest

import captioner as package
from dataset_scripts import load_captions
from dataset_scripts.stored_features import open_features, read_features

ARRAYS = {
    name: np.random.default_rng(n).normal(size=(n, 5)).astype("f4") for name, n in [("7", 3), ("8", 1), ("90", 4)]
}
IDS = list(ARRAYS)
PADDED = np.stack([np.pad(array, [(0, 4 - len(array)), (0, 0)]) for array in ARRAYS.values()])


def in_folder(save, suffix, name="{}"):
    def write(path):
        for key, array in ARRAYS.items():
            (file := path / f"{name.format(key)}{suffix}").parent.mkdir(parents=True, exist_ok=True)
            save(file, array)

    return write


def in_hdf5(arrays):
    def write(path):
        with h5py.File(path, "w") as file:
            for name, array in arrays.items():
                file[name] = array

    return write


def in_tsv(text=bytes.decode, start="", end="\n", middle=""):
    def write(path):
        lines = [
            f"{key}\t640\t480\t{middle}{len(array)}\tAAAA\t{text(base64.b64encode(array.tobytes()))}{end}"
            for key, array in ARRAYS.items()
        ]
        path.write_bytes((start + "".join(lines)).encode())

    return write


def each(name):
    return {name.format(key): array for key, array in ARRAYS.items()}


FORMS = {
    "npy": in_folder(np.save, ".npy"),
    "npy-named-as-pictures": in_folder(np.save, ".npy", "sub/{}.jpg"),
    "npy-named-as-in-coco": in_folder(np.save, ".npy", "COCO_val2014_{:0>12}"),
    "npy-with-a-batch-axis": in_folder(lambda file, array: np.save(file, array[None].astype(">f8")), ".npy"),
    "npz": in_folder(lambda file, array: np.savez_compressed(file, boxes=array[:, :4], feat=array), ".npz"),
    "plain.npz": lambda path: np.savez(path, ids=IDS, features=PADDED),
    "compressed.npz": lambda path: np.savez_compressed(path, ids=np.array(IDS, "S"), features=PADDED),
    "fortran.npz": lambda path: np.savez(path, features=np.asfortranarray(PADDED), ids=list(map(int, IDS))),
    "each.npz": lambda path: np.savez_compressed(path, **ARRAYS),
    "each.h5": in_hdf5(ARRAYS),
    "stacked.hdf5": in_hdf5({"ids": IDS, "features": PADDED}),
    "groups.h5": in_hdf5(each("{}/features") | each("{}/boxes")),
    "suffixed.hdf5": in_hdf5(each("{}_features") | each("{}_boxes")),
    "bottom-up.tsv": in_tsv(),
    "part.tsv.0": in_tsv(str, "\ufeff", "\r\n\r\n"),
    "lxmert.tsv": in_tsv(start="id\th\tw\tobjects\tnum_boxes\tboxes\tfeatures\n", middle="AAAA\t"),
}


@pytest.fixture
def captions(tmp_path):
    def write(names=IDS):
        (tmp_path / "captions.json").write_text(json.dumps([{"id": name, "caption": "a dog"} for name in names]))
        return tmp_path / "captions.json"

    return write


def assert_holds_the_arrays(data):
    assert data["train"]["id"][:] == IDS
    for file, array in zip(data["train"]["file"][:], ARRAYS.values(), strict=True):
        np.testing.assert_array_equal(read_features(file), array)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_arrays(form, captions, tmp_path):
    FORMS[form](tmp_path / form)
    data = load_captions(captions(), features=tmp_path / form)
    assert_holds_the_arrays(data)
    assert_holds_the_arrays(load_captions(data))


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet", "dataset", "array2d", "paths", "other name"])
def test_a_column_holds_features(form, tmp_path):
    frame = pandas.DataFrame({"id": IDS, "features": [a.tolist() for a in ARRAYS.values()], "caption": "a dog runs"})
    source, options = tmp_path / f"table.{form}", {}
    if form == "jsonl":
        source.write_text("\n".join(map(json.dumps, frame.to_dict("records"))))
    elif form == "csv":
        frame.to_csv(source, index=False)
    elif form == "parquet":
        frame.to_parquet(source)
    elif form == "paths":
        FORMS["npy"](tmp_path / "arrays")
        frame.assign(features=[f"arrays/{name}.npy" for name in IDS]).to_csv(source, index=False)
    elif form == "other name":
        source, options = datasets.Dataset.from_pandas(frame.rename(columns={"features": "x"})), {"file_column": "x"}
    else:
        source = datasets.Dataset.from_pandas(frame)
        source = source.cast_column("features", datasets.Array2D((None, 5), "float32")) if form == "array2d" else source
    assert_holds_the_arrays(load_captions(source, **options))


def test_pictures_win_over_a_column_of_features_unless_it_is_named(shapes):
    rows = {"image": shapes["test"]["file"][:2], "caption": ["a dog", "a cat"], "features": [[1.0], [2.0]]}
    table = datasets.Dataset.from_dict(rows)
    assert load_captions(table)["train"]["file"][:] == rows["image"]
    files = load_captions(table, file_column="features")["train"]["file"][:]
    assert [read_features(file).item() for file in files] == [1, 2]


def test_a_ragged_cell_is_named_by_its_row():
    table = datasets.Dataset.from_dict({"caption": ["a dog", "a cat"], "features": [[[1.0]], [[1.0], [1.0, 2.0]]]})
    with pytest.raises(ValueError, match=r"row 2.*rows of one width"):
        load_captions(table)


def test_a_square_grid_is_read_with_its_channels_first_or_last(captions, tmp_path):
    grid = np.arange(1.0, 21).reshape(2, 2, 5)
    np.savez(tmp_path / "f.npz", last=grid, first=grid.transpose(2, 0, 1), unclear=np.ones((2, 3, 5)))
    rows = load_captions(captions(["last", "first", "unclear"]), features=tmp_path / "f.npz")["train"]
    for file in rows["file"][:2]:
        np.testing.assert_array_equal(read_features(file), grid.reshape(4, 5))
    with pytest.raises(ValueError, match="which axis"):
        read_features(rows["file"][2])


def test_several_files_are_joined_and_a_split_picks_among_equal_ids(tmp_path):
    for value, split in enumerate(["train", "val"], start=1):
        np.savez(tmp_path / f"{split}.npz", ids=[1], features=[[value]])
    table = datasets.Dataset.from_dict({"id": ["1", "1"], "caption": ["a dog", "a cat"], "split": ["train", "val"]})
    data = load_captions(table, features=[tmp_path / "train.npz", tmp_path / "val.npz"])
    assert [read_features(rows[0]["file"]).item() for rows in data.values()] == [1, 2]


@pytest.mark.parametrize(
    ("names", "stored", "message"),
    [
        (["cats/1.jpg", "dogs/1.jpg"], ["1"], "both match"),
        (["1"], ["1.jpg", "1.png"], "matches 2"),
        (["a", "b"], ["c"], r"No id of the data \(a, b\).*\(c\)"),
    ],
)
def test_ids_that_do_not_pair_off_are_refused(captions, tmp_path, names, stored, message):
    np.savez(tmp_path / "f.npz", ids=stored, features=np.ones((len(stored), 2)))
    with pytest.raises(ValueError, match=message):
        load_captions(captions(names), features=tmp_path / "f.npz")


def test_all_faults_are_named_at_once(captions, tmp_path):
    arrays = {"a": np.ones(4), "b": np.ones((2, 4)), "wide": np.ones(5), "nan": np.full(4, np.nan)}
    arrays |= {"huge": np.full(4, 1e300), "text": np.array(["x"]), "pickled": np.array([{}], object)}
    np.savez(tmp_path / "f.npz", **arrays)
    result = package.check(captions([*arrays, "absent"]), features=tmp_path / "f.npz")
    reasons = {one["file"].partition("//")[2].partition("@")[0]: one["reason"] for one in result["problems"]}
    words = {"wide": "5 wide, but most are 4", "nan": "NaN", "huge": "infinity", "text": "not numbers"}
    words |= {"pickled": "pickled", "absent": "no features for this id"}
    assert reasons.keys() == words.keys() and all(words[name] in reasons[name] for name in words)
    assert result["detected"]["features"]["widths"] == [4, 5]


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("f.npz", lambda path: np.savez(path, ids=IDS, features=np.array([Trap()] * 3)), "pickled"),
        ("f.npz", lambda path: np.savez(path, ids=np.array(IDS, object), features=PADDED), r"astype\(str\)"),
        ("f.pkl", lambda path: path.write_bytes(pickle.dumps(Trap())), "pickle"),
        ("f.npz", lambda path: np.savez(path, ids=IDS[:2], features=PADDED), "give each id one row"),
        ("f.npz", lambda path: np.savez(path, features=PADDED), "both `ids` and `features`"),
        ("f.npy", lambda path: np.save(path, PADDED), "a folder of ID.npy"),
        ("f.npz", lambda path: path.write_text("no archive"), "cannot be read"),
        ("f.h5", lambda path: path.write_text("no HDF5"), "cannot be read"),
        ("f.tsv", lambda path: path.write_text("7\ta dog runs\n"), "not bottom-up TSV"),
        ("empty", lambda path: path.mkdir(), "holds no features"),
        ("absent.npz", lambda path: None, "does not exist"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused(captions, tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load_captions(captions(), features=tmp_path / name)


def test_an_input_over_the_limit_is_refused_unread(captions, tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file.create_dataset("7", (10**6, 10**6), "f4", chunks=(8, 8))
    assert "over the limit" in package.check(captions(["7"]), features=tmp_path / "f.h5")["problems"][0]["reason"]


@pytest.mark.parametrize("form", ["plain.npz", "compressed.npz"])
def test_an_archive_is_mapped(tmp_path, form):
    FORMS[form](tmp_path / form)
    row = open_features(tmp_path / form)["7"]
    assert isinstance(row.base.base, np.memmap)
