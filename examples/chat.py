"""A chat page with Stop, an approval in mid-reply, and replies that survive a refresh.

pip install fastapi uvicorn
retoma dev examples/chat.py      # the server, and a worker for `chat`
python examples/chat.py          # then open http://127.0.0.1:8000, and ask for a refund

Whoever has a chat's address may use it. docs/browsers.md shows how to put it behind a sign-in.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any
from uuid import UUID

import uvicorn
from fastapi import Body, Depends, FastAPI, HTTPException, Request
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

from retoma import (
    Client,
    HookClosed,
    Query,
    ReplyNotFound,
    Run,
    RunClosed,
    RunNotFound,
    Signal,
    Update,
    activity,
    activity_info,
    condition,
    continue_as_new,
    emit,
    finish_handlers,
    run_info,
    uuid4,
    workflow,
)

# A chat whose replies nobody has read for this long is cancelled, with any reply under way.
ABANDON_AFTER = os.environ.get("CHAT_ABANDON_AFTER", "7 days")
# After so many steps the chat begins a new history, and takes its latest turns along.
STEPS_PER_HISTORY, TURNS_KEPT = 500, 100


class Message(BaseModel):
    id: UUID
    text: str = Field(min_length=1, max_length=4000)


class Turn(BaseModel):
    message: Message
    # What the model said, which stays empty if the reply was stopped.
    answer: str = ""


ask = Update("ask", Message, str)
approve = Signal("approve", bool)
messages = Query("messages", list[Message])


async def model(turns: list[Turn]) -> AsyncIterator[str]:
    """Stands in for a provider's streaming call."""
    for number in range(1, 13):
        for word in f"Thought {number} on “{turns[-1].message.text}”.".split():
            await asyncio.sleep(0.05)
            yield word + " "


@activity
async def generate(turns: list[Turn]) -> str:
    text = ""
    async for token in model(turns):
        await emit(token)
        text += token
    return text


async def pay_back(cents: int, idempotency_key: str) -> str:
    """Stands in for a payment provider."""
    return f"Refunded {cents} cents, reference {idempotency_key[:8]}"


# Stop lets it finish, and it emits its own result, so the page always says that money has moved.
@activity(cancellable=False)
async def refund(call_id: str, cents: int) -> None:
    receipt = await pay_back(cents, activity_info().idempotency_key)
    await emit({"id": call_id, "output": receipt}, "tools")


async def offer_refund(cents: int) -> None:
    """Show a tool call, and make it once the user has approved it."""
    call, hook = {"id": str(uuid4())}, approve.hook(f"refund-{uuid4()}", prompt="Refund?")
    asking = {"name": "refund", "input": {"cents": cents}, "approval": hook.token}
    await emit(call | asking, "tools")
    approved = bool(await hook.receive())
    await emit(call | {"approved": approved}, "tools")
    if approved:
        await refund(call["id"], cents)
    await emit("The money is on its way." if approved else "I have refunded nothing.")


@workflow(updates=[ask])
async def chat(earlier: tuple[Turn, ...] = ()) -> None:
    turns = list(earlier)

    async def answer(message: Message) -> str:
        turns.append(turn := Turn(message=message))
        turn.answer = await generate(turns)
        if "refund" in message.text.lower():
            await offer_refund(4200)
        return turn.answer

    messages.on(lambda: [turn.message for turn in turns])
    ask.on(answer, busy="queue")
    await condition(lambda: run_info().steps >= STEPS_PER_HISTORY)
    await finish_handlers()
    continue_as_new(tuple(turns[-TURNS_KEPT:]))


@asynccontextmanager
async def connected(_: FastAPI) -> AsyncIterator[dict[str, Client]]:
    async with Client() as client:
        yield {"retoma": client}


def run_of(request: Request, chat_id: UUID) -> Run[Any]:
    return request.state.retoma.run(f"chat-{chat_id}")


Chat = Annotated[Run[Any], Depends(run_of)]
app = FastAPI(lifespan=connected)


@app.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_suffix(".html"))


@app.get("/chats/{chat_id}")
async def so_far(run: Chat) -> list[dict[str, str]]:
    # Read first: a message that waits its turn is open before it is among the chat's own.
    waiting = {update.key: "…" for update in (await run.describe()).updates}
    said = {str(message.id): message.text for message in await run.query(messages)}
    later = {key: text for key, text in waiting.items() if key not in said}
    return [{"id": key, "text": text} for key, text in (said | later).items()]


@app.post("/chats/{chat_id}", status_code=204)
async def send(request: Request, run: Chat, message: Message) -> None:
    await request.state.retoma.start(
        chat, id=run.id, update=(ask, message), key=str(message.id), abandon_after=ABANDON_AFTER
    )


@app.get("/chats/{chat_id}/replies/{key}")
async def follow(run: Chat, key: UUID) -> StreamingResponse:
    return StreamingResponse(run.reply(str(key)).ui_stream(), media_type="text/event-stream")


@app.post("/chats/{chat_id}/replies/{key}/stop", status_code=204)
async def stop(run: Chat, key: UUID) -> None:
    await run.reply(str(key)).cancel()


@app.post("/chats/{chat_id}/approvals/{token}", status_code=204)
async def decide(
    request: Request, run: Chat, token: str, approved: Annotated[bool, Body(embed=True)]
) -> None:
    client = request.state.retoma
    if token not in [asked.token async for asked in client.approvals(run_id=run.id)]:
        raise HTTPException(409, "This chat is not waiting for that answer.")
    await client.resume(token, approved)


@app.exception_handler(RunNotFound)
@app.exception_handler(ReplyNotFound)
async def not_found(_: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": "There is no such chat or reply."}, 404)


@app.exception_handler(RunClosed)
@app.exception_handler(HookClosed)
async def too_late(_: Request, error: Exception) -> JSONResponse:
    what = "chat" if isinstance(error, RunClosed) else "question"
    return JSONResponse({"detail": f"This {what} is closed."}, 409)


if __name__ == "__main__":
    uvicorn.run(app, port=int(os.environ.get("CHAT_PORT", "8000")))
