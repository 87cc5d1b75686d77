"""The providers' wire formats: a whole reply, the events of a streamed one, and an error.

`opening`, `text` and `call` give the events that add to a reply, and `closing` those that end it.
A call is its id, the tool's name and the arguments.
"""

import json

_GOOGLE_STATUSES = {401: "UNAUTHENTICATED", 429: "RESOURCE_EXHAUSTED", 503: "UNAVAILABLE"}
_ANTHROPIC_TYPES = {401: "authentication_error", 429: "rate_limit_error", 529: "overloaded_error"}


class Chat:
    """OpenAI's chat completions, which many other providers speak too."""

    def __init__(self, model, reply):
        self.model, self.reply = model, reply

    def error(self, status):
        return {"error": {"message": self.reply.message, "type": "refusal", "code": f"e{status}"}}

    def whole(self, text, calls):
        message = {"role": "assistant", "content": text}
        if calls:
            message["tool_calls"] = [self._call(index, *call) for index, call in enumerate(calls)]
        return self._frame("chat.completion", self._reason(calls), message=message)

    def opening(self):
        return [self._chunk(role="assistant")]

    def text(self, text):
        return [self._chunk(content=text)]

    def call(self, index, *call):
        return [self._chunk(tool_calls=[self._call(index, *call)])]

    def closing(self, text, calls):
        return [self._chunk(self._reason(calls)), "[DONE]"]

    def _reason(self, calls):
        return "length" if self.reply.at_limit else "tool_calls" if calls else "stop"

    def _call(self, index, id, name, args):
        function = {"name": name, "arguments": json.dumps(args)}
        return {"index": index, "id": id, "type": "function", "function": function}

    def _chunk(self, reason=None, **delta):
        return self._frame("chat.completion.chunk", reason, delta=delta)

    def _frame(self, kind, reason, **choice):
        usage = {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}
        return {
            "id": "reply",
            "object": kind,
            "created": 1,
            "model": self.model,
            "choices": [{"index": 0, "finish_reason": reason, **choice}],
            "usage": usage if reason else None,
        }


class Responses(Chat):
    """OpenAI's responses."""

    def whole(self, text, calls):
        output = [self._message(text)] if text else []
        cached = {"cached_tokens": 0, "cache_write_tokens": 0}
        details = {"input_tokens_details": cached, "output_tokens_details": {"reasoning_tokens": 0}}
        return self._response("incomplete" if self.reply.at_limit else "completed") | {
            "output": output + [self._item(*call) for call in calls],
            "usage": {"input_tokens": 5, "output_tokens": 2, "total_tokens": 7, **details},
            "incomplete_details": {"reason": "max_output_tokens"} if self.reply.at_limit else None,
        }

    def opening(self):
        return [self._event("created", response=self._response("in_progress"))]

    def text(self, text):
        where = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
        return [self._event("output_text.delta", delta=text, logprobs=[], **where)]

    def call(self, index, *call):
        item = self._item(*call)
        return [self._event("output_item.added", output_index=index + 1, item=item)]

    def closing(self, text, calls):
        response = self.whole(text, calls)
        return [self._event(response["status"], response=response)]

    def _event(self, kind, **fields):
        return {"type": f"response.{kind}", "sequence_number": 0, **fields}

    def _response(self, status):
        head = {"id": "resp_1", "object": "response", "created_at": 1, "model": self.model}
        return head | {"status": status, "output": [], "tools": [], "tool_choice": "auto"}

    def _message(self, text):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        return {"type": "message", "id": "msg_1", "role": "assistant", "content": content}

    def _item(self, id, name, args):
        call = {"call_id": id, "name": name, "arguments": json.dumps(args)}
        return {"type": "function_call", "id": f"fc_{id}", **call}


class Anthropic:
    """Anthropic's messages."""

    def __init__(self, model, reply):
        self.model, self.reply = model, reply
        self._blocks = 0

    def error(self, status):
        kind = _ANTHROPIC_TYPES.get(status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": self.reply.message}}

    def whole(self, text, calls):
        content = [{"type": "text", "text": text}] if text else []
        content += [{"type": "tool_use", "id": id, "name": n, "input": a} for id, n, a in calls]
        return self._message(content) | {"stop_reason": self._reason(calls)}

    def opening(self):
        return [{"type": "message_start", "message": self._message([])}]

    def text(self, text):
        begun = [] if self._blocks else self._begin(type="text", text="")
        return [*begun, self._delta(type="text_delta", text=text)]

    def call(self, index, id, name, args):
        begun = self._begin(type="tool_use", id=id, name=name, input={})
        return [*begun, self._delta(type="input_json_delta", partial_json=json.dumps(args))]

    def closing(self, text, calls):
        delta = {"stop_reason": self._reason(calls)}
        last = {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 2}}
        return [*self._end(), last, {"type": "message_stop"}]

    def _reason(self, calls):
        return "max_tokens" if self.reply.at_limit else "tool_use" if calls else "end_turn"

    def _begin(self, **block):
        begin = {"type": "content_block_start", "index": self._blocks, "content_block": block}
        events = [*self._end(), begin]
        self._blocks += 1
        return events

    def _delta(self, **delta):
        return {"type": "content_block_delta", "index": self._blocks - 1, "delta": delta}

    def _end(self):
        return [{"type": "content_block_stop", "index": self._blocks - 1}] if self._blocks else []

    def _message(self, content):
        head = {"id": "msg_1", "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": content, "usage": {"input_tokens": 5, "output_tokens": 2}}


class Gemini:
    """Google's `generateContent`."""

    def __init__(self, model, reply):
        self.model, self.reply = model, reply

    def error(self, status):
        name = _GOOGLE_STATUSES.get(status, "UNKNOWN")
        return {"error": {"code": status, "message": self.reply.message, "status": name}}

    def whole(self, text, calls):
        parts = [{"text": text}] if text else []
        parts += [self._call(*call) for call in calls]
        reason = "MAX_TOKENS" if self.reply.at_limit else "STOP"
        usage = {"promptTokenCount": 5, "candidatesTokenCount": 2, "totalTokenCount": 7}
        return self._frame(parts, finishReason=reason) | {"usageMetadata": usage}

    def opening(self):
        return [self._frame([])]

    def text(self, text):
        return [self._frame([{"text": text}])]

    def call(self, index, *call):
        return [self._frame([self._call(*call)])]

    def closing(self, text, calls):
        return [self.whole("", [])]

    def _call(self, id, name, args):
        return {"functionCall": {"id": id, "name": name, "args": args}}

    def _frame(self, parts, **candidate):
        candidate["content"] = {"role": "model", "parts": parts}
        return {"responseId": "reply", "modelVersion": self.model, "candidates": [candidate]}


class Interactions:
    """Google's interactions."""

    def __init__(self, model, reply):
        self.model, self.reply = model, reply
        self._steps = 0

    def error(self, status):
        return {"error": {"code": f"e{status}", "message": self.reply.message}}

    def whole(self, text, calls):
        steps = [{"type": "model_output", "content": [{"type": "text", "text": text}]}]
        steps = steps[: bool(text)] + [self._call(*call) for call in calls]
        return self._ended(calls) | {"steps": steps}

    def opening(self):
        interaction = {"id": "reply", "model": self.model, "status": "in_progress"}
        return [{"event_type": "interaction.created", "interaction": interaction}]

    def text(self, text):
        begun = [] if self._steps else self._begin({"type": "model_output"})
        delta = {"type": "text", "text": text}
        return [*begun, {"event_type": "step.delta", "index": 0, "delta": delta}]

    def call(self, index, *call):
        return self._begin(self._call(*call))

    def closing(self, text, calls):
        last = {"event_type": "interaction.completed", "interaction": self._ended(calls)}
        return [*self._end(), last]

    def _call(self, id, name, args):
        return {"type": "function_call", "id": id, "name": name, "arguments": args}

    def _begin(self, step):
        events = [*self._end(), {"event_type": "step.start", "index": self._steps, "step": step}]
        self._steps += 1
        return events

    def _end(self):
        return [{"event_type": "step.stop", "index": self._steps - 1}] if self._steps else []

    def _ended(self, calls):
        status = (
            "incomplete" if self.reply.at_limit else "requires_action" if calls else "completed"
        )
        usage = {"total_input_tokens": 5, "total_output_tokens": 2, "total_tokens": 7}
        return {"id": "reply", "model": self.model, "status": status, "usage": usage}
