"""Spreads the requests of a `FallbackModel` over steps, so that each attempt makes only one.

When the chain moves on to its next model, the attempt fails, which withdraws its text. Its failure
says how each model so far has answered. The next step runs the chain again with those answers in
place of the requests, and so reaches the next model.
"""

import json
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import ModelResponse

from retoma import ActivityError, FatalError, Retry, activity_info
from retoma._authoring.integration import seconds
from retoma.pydantic_ai._error_codec import adapter_for, describe, rebuild

_DETAILS = "fell_back"
_LARGEST = 200_000

# A model's id, and either its described error or the reply that was rejected.
Answers = list[dict[str, str]]


class MovedOn(BaseException):
    """Ends the attempt with `failure`. It is no `Exception`, which the chain would fall back on."""

    def __init__(self, failure: FatalError) -> None:
        self.failure = failure


class Chain:
    """Tracks one attempt's way through the models of a `FallbackModel`."""

    def __init__(self, earlier: Answers) -> None:
        self._attempt = activity_info().attempt
        # A retry begins with the first model again.
        self._earlier = earlier if self._attempt == 1 else []
        self._answers: list[tuple[str, Exception | ModelResponse | None]] = []
        self._asked = False

    def enter(self, model_id: str) -> ModelResponse | None:
        """Repeat the model's earlier answer, or return None if it is the one to ask now."""
        if self._asked and (failure := self._failure()) is not None:
            raise MovedOn(failure)
        position = len(self._answers)
        earlier = self._earlier[position] if position < len(self._earlier) else None
        if self._asked or earlier is None or earlier["model"] != model_id:
            self._asked = True
            self._answers.append((model_id, None))
            return None
        if "error" in earlier:
            self._answers.append((model_id, error := rebuild(earlier["error"])))
            raise error
        reply: ModelResponse = adapter_for(ModelResponse).validate_json(earlier["reply"])
        self._answers.append((model_id, reply))
        return reply

    def record(self, answer: Exception | ModelResponse) -> None:
        """Keep the answer of the model that was asked."""
        self._answers[-1] = self._answers[-1][0], answer

    def _failure(self) -> FatalError | None:
        """Build the failure that carries the answers so far to the next step.

        Returns None if one cannot be stored, and the chain then goes on in this attempt.
        """
        answers: Answers = []
        for model_id, answer in self._answers:
            if isinstance(answer, ModelResponse):
                reply = adapter_for(ModelResponse).dump_json(answer).decode()
                answers.append({"model": model_id, "reply": reply})
            elif answer is not None and (error := describe(answer)) is not None:
                answers.append({"model": model_id, "error": error})
            else:
                return None
        if len(json.dumps(answers)) > _LARGEST:
            return None
        model_id, last = self._answers[-1]
        why = (
            f"{type(last).__name__}: {last}" if isinstance(last, Exception) else "a rejected reply"
        )
        details = {_DETAILS: {"answers": answers, "retries": self._attempt - 1}}
        return FatalError(f"falling back from {model_id} after {why}", details=details)


def next_step(failure: ActivityError, retry: Retry | None) -> tuple[Answers, Retry] | None:
    """If the step ended because its chain moved on, return what the next one starts with.

    That is the answers so far, and what is left of the retry policy.
    """
    if not isinstance(failure.details, dict) or _DETAILS not in failure.details:
        return None
    moved: dict[str, Any] = failure.details[_DETAILS]
    retry = retry or Retry()
    delay, longest = (
        seconds(retry.first_delay, "first_delay"),
        seconds(retry.max_delay, "max_delay"),
    )
    for _ in range(moved["retries"]):
        delay = min(delay * retry.backoff, longest)
    attempts = retry.attempts and max(1, retry.attempts - moved["retries"])
    return moved["answers"], replace(retry, attempts=attempts, first_delay=delay)
