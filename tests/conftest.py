import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def real_data():
    """Gives the folder of a real data set, or skips the test."""
    root = Path(os.environ.get("CAPTIONING_TEST_DATA", ROOT.parent / "shared" / "data"))

    def find(name):
        if not (root / name).exists():
            pytest.skip(f"needs the data set {name}: set CAPTIONING_TEST_DATA to the folder that holds it")
        return root / name

    return find


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAPTIONER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
