"""A chat endpoint whose answer survives a page refresh, and stops when nobody is reading.

pip install fastapi uvicorn
retoma dev examples/chat.py      # the server, and a worker for `answer`
python examples/chat.py          # then open http://127.0.0.1:8000
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Annotated

import uvicorn
from fastapi import Body, FastAPI, Header, Request
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse

from retoma import (
    Client,
    RetomaError,
    RunCancelled,
    RunNotFound,
    Unavailable,
    activity,
    emit,
    workflow,
)

# Long enough for a refresh. After that, a closed tab cancels its answer.
ABANDON_AFTER = os.environ.get("CHAT_ABANDON_AFTER", "5s")


async def model(question: str) -> AsyncIterator[str]:
    """Stands in for a provider's streaming call."""
    for number in range(1, 41):
        for word in f"Thought {number} on “{question}”.".split():
            await asyncio.sleep(0.05)
            yield word + " "


@activity
async def generate(question: str) -> str:
    text = ""
    async for token in model(question):
        await emit(token)
        text += token
    return text


@workflow
async def answer(question: str) -> str:
    return await generate(question)


@asynccontextmanager
async def connected(_: FastAPI) -> AsyncIterator[dict[str, Client]]:
    async with Client() as client:
        yield {"retoma": client}


app = FastAPI(lifespan=connected)


@app.post("/answers")
async def ask(request: Request, question: Annotated[str, Body(embed=True)]) -> dict[str, str]:
    run = await request.state.retoma.start(answer, question, abandon_after=ABANDON_AFTER)
    return {"id": run.id}


@app.get("/answers/{run_id}")
async def follow(
    request: Request, run_id: str, last_event_id: Annotated[int, Header(ge=0)] = 0
) -> StreamingResponse:
    # A real app checks here, and in `stop`, that the run belongs to its user.
    chunks = request.state.retoma.run(run_id).stream(after=last_event_id)

    async def events() -> AsyncIterator[str]:
        ending = "done"
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    kind = "reset" if chunk.reset else "token"
                    yield f"id: {chunk.offset}\nevent: {kind}\ndata: {json.dumps(chunk.value)}\n\n"
        except RunCancelled:
            ending = "stopped"
        except Unavailable:
            return  # the browser connects again
        except RetomaError:
            ending = "failed"
        yield f"event: end\ndata: {ending}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


@app.post("/answers/{run_id}/stop")
async def stop(request: Request, run_id: str) -> None:
    await request.state.retoma.run(run_id).cancel("the user pressed Stop")


@app.exception_handler(RunNotFound)
async def not_found(_: Request, error: RunNotFound) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, status_code=404)


@app.get("/", response_class=HTMLResponse)
async def page() -> str:
    return """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>Chat</title>
<body style="font: 1rem/1.5 system-ui; max-width: 40rem; margin: 3rem auto; padding: 0 1rem">
<form id="form">
  <input id="question" aria-label="Question" placeholder="Ask something" required autofocus>
  <button id="ask">Ask</button>
  <button id="halt" type="button" disabled>Stop</button>
  <small id="state" role="status"></small>
</form>
<p id="text"></p>
<script>
  const url = () => "/answers/" + encodeURIComponent(location.hash.slice(1));
  const show = (words, busy) => {
    state.textContent = words;
    ask.disabled = busy;
    halt.disabled = !busy;
  };

  function follow() {
    const events = new EventSource(url());
    text.textContent = "";
    show("answering", true);
    events.addEventListener("token", (event) => text.append(JSON.parse(event.data)));
    // One attempt speaks at a time here, so a reset withdraws all of the text.
    events.addEventListener("reset", () => (text.textContent = ""));
    events.addEventListener("end", (event) => {
      events.close();
      show(event.data, false);
    });
  }

  form.onsubmit = async (event) => {
    event.preventDefault();
    const response = await fetch("/answers", {
      method: "POST",
      headers: { "content-type": "application/json" },
      body: JSON.stringify({ question: question.value }),
    });
    if (!response.ok) return show("failed", false);
    history.replaceState(null, "", "#" + (await response.json()).id);
    follow();
  };
  halt.onclick = () => fetch(url() + "/stop", { method: "POST" });
  if (location.hash) follow();
</script>
"""


if __name__ == "__main__":
    uvicorn.run(app, port=int(os.environ.get("CHAT_PORT", "8000")))
