import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from caption_metrics import meteor_process


@pytest.fixture
def without_java(monkeypatch, tmp_path):
    meteor_process.close()
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))


@pytest.fixture(scope="session")
def java():
    pytest.importorskip("pycocoevalcap")
    if not shutil.which("java"):
        pytest.skip("needs Java")


@pytest.fixture
def fake_java(monkeypatch, tmp_path):
    """Puts a Python script on the PATH as `java`."""

    def install(source):
        meteor_process.close()
        program = tmp_path / "bin" / "java"
        program.parent.mkdir(exist_ok=True)
        program.write_text(f"#!{sys.executable} -S\nimport os, sys, time\n{source}\n", encoding="utf-8")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(program.parent))
        monkeypatch.setattr(meteor_process, "_find_jar", lambda: tmp_path / "meteor-1.5.jar")

    yield install
    meteor_process.close()


@pytest.fixture(scope="session")
def reference_tokens(java):
    """pycocoevalcap's tokens. Its own wrapper is not used, because that writes into its install folder."""
    from pycocoevalcap.tokenizer import ptbtokenizer

    jar = Path(ptbtokenizer.__file__).with_name(ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR)
    command = ["java", "-cp", jar, "edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase"]

    def tokenize(captions):
        text = "\n".join(caption.replace("\n", " ") for caption in captions)
        lines = (
            subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout.decode().split("\n")
        )
        assert len(lines) == len(captions)
        return [" ".join(t for t in line.rstrip().split(" ") if t not in ptbtokenizer.PUNCTUATIONS) for line in lines]

    return tokenize


@pytest.fixture(scope="session")
def reference_scores():
    """pycocoevalcap's corpus and per-item scores of tokenized captions, times 100. This part of it needs no Java."""
    pytest.importorskip("pycocoevalcap")
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    def compute(predictions, references):
        inputs = dict(enumerate(references)), {item: [caption] for item, caption in enumerate(predictions)}
        bleu = zip(*Bleu().compute_score(*inputs, verbose=0), strict=True)
        results = {f"bleu_{order}": result for order, result in enumerate(bleu, 1)}
        results |= {"rouge_l": Rouge().compute_score(*inputs), "cider_d": Cider().compute_score(*inputs)}
        corpus = {name: 100 * value for name, (value, _) in results.items()}
        return corpus, {name: [100 * value for value in values] for name, (_, values) in results.items()}

    return compute


@pytest.fixture(scope="session")
def published(real_data):
    """The 1,000 predictions of the COCO scorer's own example, and their references."""
    folder = real_data("metric-checks")
    results = json.loads((folder / "captions_val2014_fakecap_results.json").read_text(encoding="utf-8"))
    references = json.loads((folder / "fakecap_raw_references.json").read_text(encoding="utf-8"))
    return [result["caption"] for result in results], [references[str(result["image_id"])] for result in results]


@pytest.fixture
def corpus():
    predictions = ["A dog runs on the grass.", "Two cats sleep on a bed", "a man rides a horse"]
    references = [
        ["A dog runs across the grass.", "The brown dog is running."],
        ["Two cats sleep on a sofa.", "Cats, asleep."],
        ["A woman rides a red bike.", "A cyclist in the city."],
    ]
    return predictions, references
