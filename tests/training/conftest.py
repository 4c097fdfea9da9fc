import pytest

from dataset_scripts.selection import with_column
from trainers import CaptionTrainer, GPCTrainer, RLOOTrainer, SCSTTrainer

TRAINERS = {"xe": CaptionTrainer, "scst": SCSTTrainer, "gpc": GPCTrainer, "rloo": RLOOTrainer}


@pytest.fixture(params=["lstm", "mlaic", "transformer"])
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def labelled(shapes):
    """The shapes, with uneven numbers of captions, and with the labels that `make_model("mlaic")` knows."""
    from datasets import ClassLabel, DatasetDict, List

    def label(rows):
        captions = [row[: 1 + index % 2] for index, row in enumerate(rows["captions"][:])]
        tags = [[["NP/N", "N/N", "N"] + [""] * (len(text.split()) - 3) for text in row] for row in captions]
        objects = [[0] * row[0].count("circle") + [1] * row[0].count("red square") for row in captions]
        rows = with_column(with_column(rows, "captions", captions), "tags", tags)
        return with_column(rows, "objects", objects, List(ClassLabel(names=["circle", "red square"])))

    return DatasetDict({split: label(rows) for split, rows in shapes.items()})


@pytest.fixture
def make_trainer(tmp_path_factory):
    def make(objective, model, train, validation=None, extras=None, **arguments):
        defaults = {"output_dir": str(tmp_path_factory.mktemp("run")), "save_strategy": "no", "warmup_steps": 0}
        args = TRAINERS[objective].arguments_class(**{**defaults, **arguments})
        return TRAINERS[objective](model, args, train_dataset=train, eval_dataset=validation, **(extras or {}))

    return make
