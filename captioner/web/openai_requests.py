"""Requests of OpenAI's API, as far as a captioner can honour them: one picture in, its caption out."""

import base64
from typing import Annotated, Any, Literal, Self

from fastapi import HTTPException
from pydantic import BaseModel, ConfigDict, Field, ValidationError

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
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    n: Annotated[int, Field(ge=1, le=_MOST_CHOICES)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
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

    def decoding(self, usual: dict[str, Any]) -> dict[str, Any]:
        """What it changes in the server's `usual` options.

        Most clients send a temperature unasked, and samples are far worse captions. So it never starts the sampling.
        """
        changes: dict[str, Any] = {}
        if usual["do_sample"] and 0 in (self.temperature, self.top_p):
            changes["do_sample"] = False
        elif usual["do_sample"]:
            changes["temperature"] = max(self.temperature or usual["temperature"], _LEAST_TEMPERATURE)
            changes["top_p"] = self.top_p or usual["top_p"]
        if self.max_tokens and self.max_tokens < usual["max_new_tokens"]:
            changes["max_new_tokens"] = self.max_tokens
        return changes


class ChatRequest(CaptionRequest):
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: list[str] | str | None = None

    def model_post_init(self, _: Any) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens


class TextFormat(BaseModel):
    type: Literal["text"]


class TextOptions(BaseModel):
    format: TextFormat | None = None


class ResponsesRequest(CaptionRequest):
    messages: list[Message] = Field(alias="input")
    max_tokens: Annotated[int, Field(ge=1)] | None = Field(None, alias="max_output_tokens")
    n: Literal[1] | None = None
    text: TextOptions | None = None
