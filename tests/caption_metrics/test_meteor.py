import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from caption_metrics import meteor, score, tokenize

COUNTS = "2 2 0 0 2 2 0 0" + " 0" * 12 + " 1 2 2"
WORKING = f"for line in sys.stdin: print({COUNTS!r}, flush=True)"
FAULTS = {
    "dies at once": ("sys.exit('no heap')", "stopped.*no heap"),
    "dies later": (f"input(); print({COUNTS!r})", "stopped"),
    "hangs": ("time.sleep(600)", "no answer in 0.2 s"),
    "talks nonsense": ("input(); print('Error: 0,5', flush=True); time.sleep(600)", "answered 'Error: 0,5'"),
}


@pytest.fixture(scope="module")
def german_java(java):
    """The real jar, started once, by a user whose Java speaks German."""
    meteor.close()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAVA_TOOL_OPTIONS", "-Duser.language=de -Duser.country=DE -Dfile.encoding=ISO-8859-1")
        patch.setenv("_JAVA_OPTIONS", "-Duser.language=de -XX:+UseSerialGC -XX:TieredStopAtLevel=1")
        yield
    meteor.close()


@pytest.mark.usefixtures("german_java")
class TestTheRealJar:
    def test_the_published_score(self, published):
        assert round(score(*published)["meteor"], 1) == 19.5

    def test_scores_from_counts_equal_the_jars_own(self, corpus):
        predictions, references = corpus
        predictions, references = [*predictions, "a café", "", "zz"], [*references, ["A café."], ["a dog"], ["yy"]]
        result = score(predictions, references, "meteor", per_item=True)
        counts = meteor.alignment_counts(tokenize(predictions), [tokenize(group) for group in references])
        jar = meteor._shared._process
        jar.stdin.write(" ||| ".join(["EVAL", *(" ".join(map(str, row)) for row in counts)]).encode() + b"\n")
        jar.stdin.flush()
        expected = [100 * float(jar.stdout.readline()) for _ in range(len(predictions) + 1)]
        assert [*result["per_item"]["meteor"], result["meteor"]] == pytest.approx(expected, abs=1e-8)
        assert expected[3:6] == [100, 0, 0]

    @pytest.mark.parametrize("intruder", ["\n", "\r", "\u2028", " ||| "])
    def test_no_caption_shifts_or_splits(self, corpus, intruder):
        predictions, references = corpus
        broken = [caption.replace(" ", intruder, 1) for caption in predictions]
        broken_references = [[caption.replace(" ", intruder, 1) for caption in group] for group in references]
        options = {"metrics": "meteor", "tokenizer": "whitespace", "per_item": True}
        assert score(broken, broken_references, **options) == score(*corpus, **options)

    def test_threads_share_one_process(self, corpus):
        expected, jar = score(*corpus, "meteor"), meteor._shared
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda _: score(*corpus, "meteor"), range(8))) == [expected] * 8
        assert meteor._shared is jar


def test_without_java_it_is_left_out_or_refused(corpus, without_java, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(meteor, "_find_jar", lambda: tmp_path)
    assert "meteor" not in score(*corpus)
    assert "METEOR is left out" in caplog.text
    with pytest.raises(OSError, match="install a Java runtime"):
        score(*corpus, "meteor")


def test_it_is_left_out_for_other_scripts_unless_asked_for(fake_java):
    fake_java(WORKING)
    inputs = ["狗", "猫"], [["狗"], ["猫"]]
    assert "meteor" not in score(*inputs, tokenizer="auto")
    assert "meteor" in score(*inputs, "meteor", tokenizer="auto")


def test_without_the_extra_the_remedy_is_named(corpus, monkeypatch):
    monkeypatch.setattr(meteor.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(OSError, match="pip install pycocoevalcap"):
        score(*corpus, "meteor")


@pytest.mark.parametrize(("source", "message"), FAULTS.values(), ids=FAULTS)
def test_a_failing_java_gives_an_error_and_is_ended(corpus, fake_java, monkeypatch, source, message):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **kw: started.append(start(*args, **kw)) or started[-1])
    monkeypatch.setenv("CAPTIONER_METEOR_TIMEOUT", "0.2" if "no answer" in message else "60")
    fake_java(source)
    # More than a pipe holds, so that writing to a process that does not read would block.
    references = [["word " * 1500] * 20] * 3
    with pytest.raises(OSError, match=message):
        score(corpus[0], references, "meteor")
    assert [process.poll() is not None for process in started] == [True]


def test_a_failure_costs_no_other_score_unless_meteor_was_asked_for(corpus, fake_java, caplog):
    fake_java("sys.exit(1)")
    assert score(*corpus) == score(*corpus, ["bleu", "rouge_l", "cider_d"])
    assert "METEOR is left out" in caplog.text


def test_a_process_that_died_between_calls_is_replaced(corpus, fake_java):
    fake_java(WORKING)
    assert score(*corpus, "meteor")["meteor"] == 100
    meteor._shared._process.kill()
    meteor._shared._process.wait()
    assert score(*corpus, "meteor")["meteor"] == 100


def test_a_talkative_java_does_not_block(corpus, fake_java):
    fake_java(f"sys.stderr.write('warning\\n' * 100_000)\n{WORKING}")
    assert score(*corpus, "meteor")["meteor"] == 100


def test_a_forked_child_leaves_the_parents_process_alone(corpus, fake_java, monkeypatch):
    fake_java(WORKING)
    score(*corpus, "meteor")
    parents, child_id = meteor._shared, os.getpid() + 1
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: child_id)
        assert score(*corpus, "meteor")["meteor"] == 100
        assert meteor._shared is not parents
        meteor.close()
    assert parents.is_usable()
    parents.close()
