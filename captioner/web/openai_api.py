"""OpenAI's API, as far as a captioner can honour it: one picture in, its caption out.

Limits on tokens, `n` and `stop` are honoured, and a stream brings the caption in one piece. `temperature`, `top_p` and
`seed` count only on a server that samples, since a model's own decoding gives better captions. Tools and hints are
passed over, and nothing is stored. A required tool, a JSON format, `logprobs`, penalties and anything else are refused.
"""

import base64
import json
import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Literal, Self

from fastapi import HTTPException
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from captioner.predictions.pipelines import several_captions

_MOST_CHOICES = 16
_LEAST_TEMPERATURE = 1e-3  # Below it, logits overflow, and sampling is greedy anyway.
_NEVER_FETCHED = "Send the picture itself, as a data URL in base64. No URL or path is ever fetched."
# Settings that cannot be honoured, each with the values that ask for nothing.
_NEUTRAL: dict[str, tuple] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "logprobs", "top_logprobs", "background"), (0,)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}
# Offers, hints and labels, which any model is free to make nothing of.
_OPTIONAL = (
    *("tools", "functions", "parallel_tool_calls", "max_tool_calls", "verbosity", "reasoning", "reasoning_effort"),
    *("instructions", "include", "truncation", "store", "service_tier", "user", "metadata", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)


class BadRequest(HTTPException):
    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(400, message)
        self.param, self.code = param, code


def error_body(error: Any) -> dict[str, Any]:
    kind = "server_error" if error.status_code >= 500 else "invalid_request_error"
    code = "invalid_api_key" if error.status_code == 401 else getattr(error, "code", None)
    return {"error": {"message": error.detail, "type": kind, "param": getattr(error, "param", None), "code": code}}


class ImageUrl(BaseModel):
    url: str


class Part(BaseModel):
    type: Literal["text", "image_url", "input_text", "input_image", "output_text"]
    text: str = ""
    image_url: ImageUrl | str | None = None


class Message(BaseModel):
    role: str = ""  # A tool's call or result has none.
    content: list[Part] | str | None = None

    @property
    def parts(self) -> list[Part]:
        return [Part(type="text", text=self.content)] if isinstance(self.content, str) else self.content or []


class StreamOptions(BaseModel):
    include_usage: bool = False


class CaptionRequest(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    messages: list[Message]
    model: str = ""  # There is one model, which answers to any name.
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    n: int | None = Field(None, ge=1, le=_MOST_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    context: dict[str, str | int | float | None] | None = None  # Ours: the facts that a model may need.

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as errors:
            error = max(errors.errors(), key=lambda one: len(one["loc"]))
            param = str(error["loc"][0]) if error["loc"] else None
            raise BadRequest(f"{param or 'The body'} cannot be used: {error['msg']}.", param, "invalid_value") from None
        for name, value in (request.model_extra or {}).items():
            if value is not None and name not in _OPTIONAL and value not in _NEUTRAL.get(name, ()):
                raise BadRequest(f"A captioner cannot honour {name:.60}. Leave it out.", name, "unsupported_parameter")
        return request

    def picture(self) -> bytes:
        param = type(self).model_fields["messages"].alias or "messages"
        urls = [part.image_url for part in self._last_turn() if part.type in ("image_url", "input_image")]
        if len(urls) != 1:
            raise BadRequest(f"The user's last message must hold one picture, and holds {len(urls)}.", param)
        url = urls[0].url if isinstance(urls[0], ImageUrl) else urls[0] or ""
        head, _, encoded = url.partition(",")
        if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
            raise BadRequest(_NEVER_FETCHED, param, "invalid_image_url")
        try:
            return base64.b64decode("".join(encoded.split()), validate=True)
        except ValueError:
            raise BadRequest("The picture's data URL is not valid base64.", param, "invalid_base64") from None

    def facts(self, names: list[str]) -> dict[str, Any] | None:
        """A client that can send only text gives them as lines such as `material: oak`."""
        if self.context is not None or not names:
            return self.context
        lines = [line.partition(":") for part in self._last_turn() for line in part.text.splitlines()]
        found = {name.strip().casefold(): value for name, colon, value in reversed(lines) if colon}
        return {name: found[name.casefold()] for name in names if name.casefold() in found}

    def _last_turn(self) -> list[Part]:
        return next((message.parts for message in reversed(self.messages) if message.role == "user"), [])

    def options(self, pipe: Any, flags: dict[str, Any]) -> dict[str, Any]:
        """For the pipeline: the server's decoding `flags`, with this request's changes.

        Most clients send a temperature unasked, and samples are far worse captions. So it never starts the sampling.
        """
        usual, options = pipe.model.decoding(**flags), dict(flags)
        samples = usual["do_sample"] and 0 not in (self.temperature, self.top_p)
        if samples:
            options["temperature"] = max(self.temperature or usual["temperature"], _LEAST_TEMPERATURE)
            options["top_p"] = self.top_p or usual["top_p"]
        elif usual["do_sample"]:  # Two ways to decode do not mix.
            options = {name: flags[name] for name in flags.keys() & {"max_new_tokens", "no_repeat_ngram_size"}}
            options["do_sample"] = False
        if samples and self.seed is not None:
            options["seed"] = self.seed
        if self.max_tokens and self.max_tokens < usual["max_new_tokens"]:
            options["max_new_tokens"] = self.max_tokens
        if self.n and self.n > 1:
            options |= several_captions(pipe, {"do_sample": samples}, self.n)
        return options | {"return_lengths": True}

    @abstractmethod
    def answer(self, model: str, captions: list[dict[str, Any]]) -> dict[str, Any]:
        """Takes the pipeline's captions, with their lengths."""

    @abstractmethod
    def events(self, whole: dict[str, Any]) -> Iterator[str]:
        """A finished answer as a stream. Beam search and consensus know no word until they know them all."""


class ChatRequest(CaptionRequest):
    """OpenAI's chat API, for one picture in a data URL. The answer is its caption, whatever the text asks."""

    max_completion_tokens: int | None = Field(None, ge=1)
    stop: list[str] | str | None = None

    def model_post_init(self, _: Any) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens

    def answer(self, model: str, captions: list[dict[str, Any]]) -> dict[str, Any]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        choices = []
        for index, caption in enumerate(captions):
            text = caption["generated_text"]
            end = min((text.index(stop) for stop in stops if stop and stop in text), default=None)
            message = {"role": "assistant", "content": text[:end], "refusal": None}
            reason = "stop" if caption["ended"] or end is not None else "length"
            choices.append({"index": index, "message": message, "logprobs": None, "finish_reason": reason})
        tokens = sum(caption["length"] for caption in captions)
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": model,
            "choices": choices,
            "usage": {"prompt_tokens": 0, "completion_tokens": tokens, "total_tokens": tokens},
        }

    def events(self, whole: dict[str, Any]) -> Iterator[str]:
        def event(choices: list[dict[str, Any]], **more: Any) -> str:
            head = {name: whole[name] for name in ("id", "created", "model")}
            return f"data: {json.dumps({**head, 'object': 'chat.completion.chunk', 'choices': choices, **more})}\n\n"

        for choice in whole["choices"]:
            for delta in ({"role": "assistant", "content": ""}, {"content": choice["message"]["content"]}, {}):
                reason = None if delta else choice["finish_reason"]
                yield event([{"index": choice["index"], "delta": delta, "logprobs": None, "finish_reason": reason}])
        if self.stream_options and self.stream_options.include_usage:
            yield event([], usage=whole["usage"])
        yield "data: [DONE]\n\n"


class TextFormat(BaseModel):
    type: Literal["text"]


class TextOptions(BaseModel):
    format: TextFormat | None = None


class ResponsesRequest(CaptionRequest):
    """OpenAI's Responses API, for one picture in a data URL. The answer is its caption, whatever the text asks."""

    messages: list[Message] = Field(alias="input")
    max_tokens: int | None = Field(None, ge=1, alias="max_output_tokens")
    n: Literal[1] | None = None
    text: TextOptions | None = None

    def answer(self, model: str, captions: list[dict[str, Any]]) -> dict[str, Any]:
        (caption,) = captions
        status = "completed" if caption["ended"] else "incomplete"
        part = {"type": "output_text", "text": caption["generated_text"], "annotations": []}
        message = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "status": status}
        return {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": status,
            "incomplete_details": None if caption["ended"] else {"reason": "max_output_tokens"},
            "output": [message | {"content": [part]}],
            "tools": [],
            "tool_choice": "none",
            "parallel_tool_calls": False,
            "usage": {
                "input_tokens": 0,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": caption["length"],
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": caption["length"],
            },
        }

    def events(self, whole: dict[str, Any]) -> Iterator[str]:
        (message,) = whole["output"]
        (part,) = message["content"]
        place = {"item_id": message["id"], "output_index": 0, "content_index": 0}
        steps = {
            "created": {"response": whole | {"status": "in_progress", "output": [], "usage": None}},
            "output_item.added": {"output_index": 0, "item": message | {"status": "in_progress", "content": []}},
            "content_part.added": place | {"part": part | {"text": ""}},
            "output_text.delta": place | {"delta": part["text"], "logprobs": []},
            "output_text.done": place | {"text": part["text"], "logprobs": []},
            "content_part.done": place | {"part": part},
            "output_item.done": {"output_index": 0, "item": message},
            whole["status"]: {"response": whole},
        }
        for number, (step, fields) in enumerate(steps.items()):
            event = {"type": f"response.{step}", "sequence_number": number, **fields}
            yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"
