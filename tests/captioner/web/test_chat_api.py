"""The chat completions and responses of `captioner serve`, through OpenAI's own client."""

import base64
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.parse import urljoin

import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

import captioner
from captioner.web import ServeOptions
from captioner.web.serving import serving_app


def messages(*urls, text="Describe this picture."):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls]
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": text}, *parts]},
    ]


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(Path(file).read_bytes()).decode()


def turns(url):
    """As PhotoPrism sends them."""
    parts = [{"type": "input_text", "text": "Describe it."}, {"type": "input_image", "image_url": url, "detail": "low"}]
    return [
        {"role": "system", "type": "message", "content": [{"type": "input_text", "text": "Be brief."}]},
        {"role": "user", "type": "message", "content": parts},
    ]


def client_of(ask, key="any"):
    return openai.OpenAI(base_url=ask.url + "v1", api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture
def file(shapes):
    return shapes["test"][0]["file"]


@pytest.fixture
def chat(serve, file):
    return partial(client_of(serve()).chat.completions.create, model="any", messages=messages(data_url(file)))


def test_the_answer_is_the_caption_whole_or_streamed(serve, pipe, file, tiny_model_folder):
    client, expected = client_of(serve(model=(str(tiny_model_folder),))), pipe(file)[0]["generated_text"]
    (model,) = client.models.list()
    assert model.id == client.models.retrieve(model.id).id == "tiny-lstm"
    asked = {"model": model.id, "messages": messages(data_url(file)), "temperature": 0, "max_tokens": 300, "user": "me"}
    answer = client.chat.completions.create(**asked, frequency_penalty=0, tools=[], response_format={"type": "text"})
    assert [(one.message.content, one.finish_reason) for one in answer.choices] == [(expected, "stop")]
    assert answer.usage.completion_tokens == len(expected.split())
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert (streamed.choices[0].message.content, streamed.usage) == (expected, answer.usage)


def test_settings_are_honoured(chat, pipe, file):
    words = pipe(file)[0]["generated_text"].split()
    (cut,) = chat(max_completion_tokens=2).choices
    assert (len(cut.message.content.split()), cut.finish_reason) == (2, "length")
    assert chat(stop=["nowhere", f" {words[1]}"]).choices[0].message.content == words[0]

    best = [one["generated_text"] for one in pipe(file, num_return_sequences=3)]
    assert [choice.message.content for choice in chat(n=3).choices] == best


def test_a_temperature_shapes_only_the_sampling_that_the_server_was_started_with(chat, serve, pipe, file):
    own = pipe(file)[0]["generated_text"]
    for temperature in (0.7, 2):
        answers = [chat(temperature=temperature, top_p=0.99, seed=seed) for seed in range(4)]
        assert {answer.choices[0].message.content for answer in answers} == {own}

    sampling = client_of(serve(do_sample=True, temperature=0.001)).chat.completions

    def texts(**settings):
        answer = sampling.create(model="any", messages=messages(data_url(file)), **settings)
        return [choice.message.content for choice in answer.choices]

    assert texts(n=8, temperature=2, seed=1) == texts(n=8, temperature=2, seed=1) != texts(n=8, temperature=2, seed=2)
    assert set(texts(n=4) + texts(n=4, temperature=2, top_p=1e-6)) == {pipe(file, num_beams=1)[0]["generated_text"]}
    assert texts(temperature=0) == [own]


def test_tools_that_are_only_offered_do_not_stand_in_the_way(chat, pipe, file):
    tools = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]
    answer = chat(tools=tools, tool_choice="auto", parallel_tool_calls=True, verbosity="low", reasoning_effort="low")
    assert answer.choices[0].message.content == pipe(file)[0]["generated_text"]
    for choice in ("required", {"type": "function", "function": {"name": "search"}}):
        with pytest.raises(openai.BadRequestError, match="tool_choice"):
            chat(tools=tools, tool_choice=choice)


def test_the_responses_api_gives_the_caption_whole_or_streamed(serve, pipe, file):
    responses, expected = client_of(serve()).responses, pipe(file)[0]["generated_text"]
    asked = {"model": "any", "input": turns(data_url(file)), "temperature": 1, "reasoning": {"effort": "low"}}
    answer = responses.create(**asked, max_output_tokens=512, text={"verbosity": "low"}, store=False)
    assert (answer.output_text, answer.status) == (expected, "completed")
    assert answer.usage.output_tokens == len(expected.split())
    with responses.stream(**asked | {"input": [*answer.output, *asked["input"]]}) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text == expected
    cut = responses.create(**asked, max_output_tokens=2)
    assert (len(cut.output_text.split()), cut.incomplete_details.reason) == (2, "max_output_tokens")
    for settings, cause in [
        ({"text": {"format": {"type": "json_object"}}}, "text cannot be used"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"previous_response_id": answer.id}, "previous_response_id"),
        ({"input": turns(file)}, "ever fetched"),
        ({"input": "Hello"}, "input cannot be used"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            responses.create(**asked | settings)
    with pytest.raises(openai.AuthenticationError):
        client_of(serve(token="s3cret")).responses.create(**asked)


def test_openapi_describes_the_bodies(serve):
    described = serve()("GET", "/openapi.json")
    schemas = described.json["components"]["schemas"]
    for path, field, answer in [
        ("/v1/chat/completions", "messages", ChatCompletion),
        ("/v1/responses", "input", Response),
    ]:
        route = described.json["paths"][path]["post"]
        name = route["requestBody"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
        assert schemas[name]["required"] == [field] and "temperature" in schemas[name]["properties"]
        answer.model_validate(route["responses"]["200"]["content"]["application/json"]["example"])
    references = set(re.findall(r'"\$ref":"([^"]+)"', described.content.decode()))
    assert references <= {f"#/components/schemas/{name}" for name in schemas}


@pytest.mark.parametrize("remedy", ["token", "public_url"])
def test_openapi_names_the_address_behind_a_proxy(remedy, serve):
    public = "https://captions.test/tools/captioner/"
    described = serve(**{remedy: public if remedy == "public_url" else "s3cret"})("GET", "/openapi.json").json
    (server,) = described.get("servers", [{"url": "/"}])  # The standard's default.
    assert urljoin(public + "openapi.json", server["url"]).rstrip("/") == public.rstrip("/")


def test_requests_with_other_settings_share_no_batch(serve, file, gate, wait_for):
    ask = serve()
    chat = partial(client_of(ask).chat.completions.create, model="any", messages=messages(data_url(file)))
    with ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(chat, max_tokens=limit) for limit in (1, 2) * 3]
        wait_for(lambda: ask("GET", "/health").json["waiting"] == 6)
        gate.set()
    assert [answer.result().usage.completion_tokens for answer in answers] == [1, 2] * 3


def test_what_cannot_be_honoured_is_refused_in_its_format(chat, serve, file):
    for settings, param, cause in [
        ({"messages": messages(serve().url + "a.png")}, "messages", "ever fetched"),
        ({"messages": messages(file)}, "messages", "ever fetched"),
        ({"messages": messages("data:image/png;base64,*")}, "messages", "base64"),
        ({"messages": messages("data:image/png;base64,AAAA")}, None, "not a picture"),
        ({"messages": messages()}, "messages", "holds 0"),
        ({"messages": messages(*[data_url(file)] * 2)}, "messages", "holds 2"),
        ({"logprobs": True}, "logprobs", "cannot honour"),
        ({"presence_penalty": 0.5}, "presence_penalty", "cannot honour"),
        ({"response_format": {"type": "json_object"}}, "response_format", "cannot honour"),
        ({"extra_body": {"mirostat": 1}}, "mirostat", "cannot honour"),
        ({"extra_body": {"context": {"material": "oak"}}}, None, "without facts"),
        ({"temperature": 3}, "temperature", "less than or equal to 2"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause) as refusal:
            chat(**settings)
        assert (refusal.value.type, refusal.value.param) == ("invalid_request_error", param)
    guarded = serve(token="s3cret")
    with pytest.raises(openai.AuthenticationError) as refusal:
        client_of(guarded).models.list()
    assert refusal.value.code == "invalid_api_key" and client_of(guarded, "s3cret").models.list().data
    with pytest.raises(openai.NotFoundError) as refusal:
        client_of(guarded, "s3cret").embeddings.create(model="any", input="a")
    assert refusal.value.type == "invalid_request_error"


def test_a_model_of_transformers_answers_too(run_app, stock_folder, file):
    pipe = captioner.pipeline(stock_folder("smolvlm"), prompt="Name it.")
    client = client_of(run_app(serving_app(pipe, ServeOptions())))
    answer = client.chat.completions.create(model="any", messages=messages(data_url(file)), max_tokens=3)
    assert answer.choices[0].message.content == pipe(file, max_new_tokens=3)[0]["generated_text"]
    sampling = client_of(run_app(serving_app(pipe, ServeOptions(do_sample=True)))).responses
    coldest = sampling.create(model="any", input=turns(data_url(file)), max_output_tokens=3, top_p=1e-6)
    assert coldest.output_text == answer.choices[0].message.content
