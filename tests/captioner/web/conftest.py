import threading

import pytest

from captioner.predictions.pipelines import pipeline
from captioner.web import ServeOptions
from captioner.web.serving import serving_app


@pytest.fixture(scope="module")
def pipe(tiny_model_folder):
    return pipeline(tiny_model_folder)


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("CAPTIONER_TOKEN", raising=False)


@pytest.fixture
def serve(run_app, pipe):
    return lambda port=0, **options: run_app(serving_app(pipe, ServeOptions(**options)), port)


@pytest.fixture
def gate(pipe, monkeypatch):
    """Holds batches back until it is set, and notes their sizes."""
    gate, caption = threading.Event(), pipe._caption
    gate.sizes = []

    def when_open(read, options):
        gate.wait(60)
        gate.sizes.append(len(read))
        return caption(read, options)

    monkeypatch.setattr(pipe, "_caption", when_open)
    yield gate
    gate.set()
