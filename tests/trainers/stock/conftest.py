import re

import pytest


@pytest.fixture(params=["blip", "git", "encoder-decoder", "chat"])
def family(request):
    return request.param


@pytest.fixture(scope="session")
def run_card():
    """Runs the snippet on a folder's card for some pictures, and gives what it prints."""

    def run(folder, files):
        (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
        printed = []
        for file in files:
            own = code.replace('"path/to/this/model"', repr(str(folder)), 1).replace('"photo.jpg"', repr(str(file)), 1)
            exec(own, {"print": printed.append})
        return printed

    return run
