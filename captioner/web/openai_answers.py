"""The pipeline's captions, with their lengths, as answers of OpenAI's API."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from captioner.web.openai_requests import ChatRequest


def completion(request: ChatRequest, model: str, captions: list[dict[str, Any]]) -> dict[str, Any]:
    stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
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


def completion_events(request: ChatRequest, whole: dict[str, Any]) -> Iterator[str]:
    """A finished completion as a stream. Beam search and consensus know no word until they know them all."""

    def event(choices: list[dict[str, Any]], **more: Any) -> str:
        head = {name: whole[name] for name in ("id", "created", "model")}
        return f"data: {json.dumps({**head, 'object': 'chat.completion.chunk', 'choices': choices, **more})}\n\n"

    for choice in whole["choices"]:
        for delta in ({"role": "assistant", "content": ""}, {"content": choice["message"]["content"]}, {}):
            reason = None if delta else choice["finish_reason"]
            yield event([{"index": choice["index"], "delta": delta, "logprobs": None, "finish_reason": reason}])
    if request.stream_options and request.stream_options.include_usage:
        yield event([], usage=whole["usage"])
    yield "data: [DONE]\n\n"


def response(model: str, caption: dict[str, Any]) -> dict[str, Any]:
    status, tokens = "completed" if caption["ended"] else "incomplete", caption["length"]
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
            "output_tokens": tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": tokens,
        },
    }


def response_events(whole: dict[str, Any]) -> Iterator[str]:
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
