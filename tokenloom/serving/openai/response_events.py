"""Writes the reply of `/v1/responses` as events. The whole reply is the response that the last of them holds."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec

from tokenloom.api.errors import TokenloomError
from tokenloom.serving.common.chats import Block, BlockReply
from tokenloom.serving.common.web import Json, openai_error_reply
from tokenloom.serving.openai.response_requests import ResponseBody
from tokenloom.text.params import SamplingParams

# By the kind of a block: the start of its item's id, and the name of its text in events.
ID_PREFIXES = {"content": "msg", "reasoning": "rs", "call": "fc"}
TEXT_NAMES = {"content": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class ResponseWriter:
    """Turns the blocks of a reply into output items, and numbers the events."""

    def __init__(self, body: ResponseBody, params: SamplingParams, reply: BlockReply) -> None:
        self._reply, self._key, self._numbers = reply, uuid.uuid4().hex, itertools.count()
        text_format = body.text and body.text.format and msgspec.to_builtins(body.text.format)
        self.response: Json = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": reply.model_name,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
            "temperature": params.temperature,
            "text": {"format": {key: x for key, x in (text_format or {"type": "text"}).items() if x is not None}},
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools or [],
            "top_p": params.top_p,
            "truncation": "disabled",
        }

    async def events(self) -> AsyncIterator[Json]:
        yield self._event("created", response=self.response)
        yield self._event("in_progress", response=self.response)
        async for step, block in self._reply.steps():
            for event in {"start": self._start, "grow": self._grow, "stop": self._stop}[step](block):
                yield event
        if self._reply.last.finish_reason == "length":
            self.response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self.response["status"] = "completed"
        self.response["usage"] = self._usage()
        yield self._event(self.response["status"], response=self.response)

    def error_event(self, error: TokenloomError) -> tuple[int, Json]:
        """Returns the event that ends a stream. OpenAI's client raises for its "error"."""
        status, body = openai_error_reply(error)
        return status, body["error"] | body | {"type": "error", "sequence_number": next(self._numbers)}

    def _start(self, block: Block) -> Iterator[Json]:
        yield self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if not block.call:
            yield self._event("content_part.added", **self._place(block), part=_part(block))

    def _grow(self, block: Block) -> Iterator[Json]:
        yield self._text_event(block, "delta", delta=block.texts[-1])

    def _stop(self, block: Block) -> Iterator[Json]:
        if block.call:
            yield self._text_event(block, "done", name=block.call.name, arguments=block.text)
        else:
            yield self._text_event(block, "done", text=block.text)
            yield self._event("content_part.done", **self._place(block), part=_part(block))
        self.response["output"].append(item := self._item(block, "incomplete" if block.is_cut else "completed"))
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _item(self, block: Block, status: str) -> Json:
        head = {"id": self._item_id(block), "status": status}
        if call := block.call:
            return head | {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": block.text}
        content = [_part(block)] if block.texts else []
        if block.kind == "reasoning":
            return head | {"type": "reasoning", "summary": [], "content": content}
        return head | {"type": "message", "role": "assistant", "content": content}

    def _item_id(self, block: Block) -> str:
        return f"{ID_PREFIXES[block.kind]}_{self._key}{block.index}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.call else place | {"content_index": 0}

    def _text_event(self, block: Block, ending: str, **fields: str) -> Json:
        event = self._event(f"{TEXT_NAMES[block.kind]}.{ending}", **self._place(block), **fields)
        return event | {"logprobs": []} if block.kind == "content" else event

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _usage(self) -> Json:
        reply = self._reply
        return {
            "input_tokens": reply.num_given,
            "input_tokens_details": {"cached_tokens": reply.num_cached, "cache_write_tokens": 0},
            "output_tokens": reply.num_generated,
            "output_tokens_details": {"reasoning_tokens": reply.last.num_reasoning_tokens},
            "total_tokens": reply.num_given + reply.num_generated,
        }


def _part(block: Block) -> Json:
    part: Json = {"type": TEXT_NAMES[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "content" else part
