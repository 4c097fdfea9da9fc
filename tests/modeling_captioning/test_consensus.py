import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from caption_metrics import DocumentFrequencies, score
from captioner.predictions.pipelines import pipeline
from modeling_captioning.confidence import NgramFrequencies, mean_cider
from modeling_captioning.loading import load_model
from modeling_captioning.model_folder import NGRAMS_NAME
from trainers.preparing import prepare_for_training
from trainers.rows import Rows

captions = st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=9), min_size=1, max_size=4)


def texts(rows):
    return [" ".join(f"w{token}" for token in row) for row in rows]


def padded(rows):
    return pad_sequence([torch.tensor(row) for row in rows], True, -1)


def scorer(candidates, references, training):
    table = DocumentFrequencies.from_references([texts(own) for own in training], "whitespace")
    options = {"tokenizer": "whitespace", "document_frequencies": table, "per_item": True}
    found = score(texts(candidates), [texts(references)] * len(candidates), "cider_d", **options)
    return [value / 100 for value in found["per_item"]["cider_d"]]


@given(captions, captions, st.lists(captions, min_size=2, max_size=6))
def test_cider_of_tokens_is_the_scorers(candidates, references, training):
    frequencies = NgramFrequencies.from_bytes(NgramFrequencies.count(training).to_bytes())
    found = mean_cider(padded(candidates), padded(references), frequencies)
    assert found.tolist() == pytest.approx(scorer(candidates, references, training), abs=1e-4)


def test_with_many_samples_it_ranks_by_the_exact_expected_cider(make_model, kind, random_features, enumerate_captions):
    model = make_model(kind, ["red circle square"], processor_settings={"max_caption_length": 2})
    training = [[[4, 5]], [[4, 6]], [[5]], [[6, 6]], [[4, 5, 6]]]
    model.attach(NGRAMS_NAME, NgramFrequencies.count(training).to_bytes())
    feature = random_features(model, 1)
    with torch.no_grad():
        every = enumerate_captions(model, feature[0], 3)
    written = [([token for token in words if token > 3], float(log_prob.exp())) for words, _, log_prob in every]
    options = {"num_beams": 8, "num_return_sequences": 8, "return_dict_in_generate": True}
    found = model.generate(features=feature, consensus_samples=4000, **options)
    candidates = [[token for token in row if token > 3] for row in found.sequences.tolist()]
    exact = sum(chance * torch.tensor(scorer(candidates, [words], training)) for words, chance in written if words)
    assert found.sequences_scores.tolist() == pytest.approx(exact.tolist(), abs=0.06)
    assert found.sequences_scores.diff().max() <= 0 and exact.max() - exact.min() > 0.3

    beams = model.generate(features=feature, **options)
    assert sorted(beams.sequences.tolist()) == sorted(found.sequences.tolist()) != found.sequences.tolist()
    if kind == "mlaic":
        pairs = [sorted(torch.cat([own.sequences, own.tags], 1).tolist()) for own in (beams, found)]
        assert pairs[0] == pairs[1]


def test_a_model_of_transformers_ranks_by_the_scorers_cider_and_saves_its_table(stock_folder, shapes, tmp_path):
    from transformers import AutoModelForImageTextToText

    import captioner
    from trainers import StockCaptioner

    model = StockCaptioner(stock_folder("git"))
    rows = Rows(shapes["train"], model)
    prepare_for_training(model, rows)
    model.set_decoding({"num_beams": 4, "consensus_samples": 16})
    inputs, training = rows.inputs([0]), list(map(model.processor.token_ids, rows.captions))
    (found,) = model.write(inputs, num_return_sequences=4)
    drawn = model.draw(model.start_from(inputs), model.decoding()["max_new_tokens"], 16, evenly=True)
    samples = [row[row >= 0].tolist() for row in model.text_tokens(drawn.words)[0]]
    expected = scorer([one.tokens[one.tokens >= 0].tolist() for one in found], samples, training)
    assert [one.score for one in found] == pytest.approx(sorted(expected, reverse=True), abs=1e-4) and expected[0] > 0

    model.save_pretrained(tmp_path)
    best = captioner.pipeline(tmp_path)(rows.files[0], return_scores=True)
    assert best == [{"generated_text": found[0].text, "score": pytest.approx(found[0].score)}]
    plain = AutoModelForImageTextToText.from_pretrained(tmp_path).generate(**inputs)
    beam = captioner.pipeline(tmp_path)(rows.files[0], consensus_samples=0)[0]["generated_text"]
    assert model.processor.tokenizer.decode(plain[0], skip_special_tokens=True) == beam


def test_it_is_saved_and_depends_on_neither_chance_nor_the_batch(tiny_model_folder, shapes, tmp_path):
    model, files = load_model(tiny_model_folder), shapes["validation"]["file"][:]
    model.set_decoding({"num_beams": 6, "consensus_samples": 16})
    model.save_pretrained(tmp_path)
    pipe, state = pipeline(tmp_path), torch.get_rng_state()
    together = pipe(files, batch_size=21)
    assert torch.get_rng_state().equal(state)
    torch.manual_seed(1)
    assert together == pipe(files, batch_size=1) != pipe(files, consensus_samples=0)
    assert pipe(files, num_beams=1) == pipeline(tiny_model_folder)(files, num_beams=1)


def test_what_it_cannot_do_is_refused(make_model, tiny_model_folder, random_features):
    model = make_model("lstm", ["red circle"])
    with pytest.raises(ValueError, match="no table of them"):
        model.generate(features=random_features(model, 1), consensus_samples=4)
    with pytest.raises(ValueError, match="set num_beams to 2 or more"):
        model.generate(features=random_features(model, 1), consensus_samples=4, num_beams=1)
    with pytest.raises(ValueError, match="damaged"):
        NgramFrequencies.from_bytes((tiny_model_folder / "ngram_frequencies.safetensors").read_bytes()[:-3])


def test_no_caption_ends_on_a_non_final_token(make_model, random_features):
    model = make_model("lstm", ["red circle square"], processor_settings={"max_caption_length": 3})
    options = {"features": random_features(model, 1), "num_beams": 30, "num_return_sequences": 30}

    def last_words(**more):
        rows = model.generate(**options, **more).tolist()
        return {row[row.index(model.config.eos_token_id) - 1] for row in rows if model.config.eos_token_id in row}

    assert (last_words(), last_words(non_final_tokens=[4, 6])) == ({4, 5, 6}, {5})
