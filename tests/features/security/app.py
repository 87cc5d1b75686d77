from retoma import FatalError, Query, Signal, activity, sleep, workflow

approve = Signal("approve", str)
other = Signal("other", str)
state = Query("state", str)


@activity
async def echo(text: str) -> str:
    return text


@activity
async def refuse(text: str) -> str:
    raise FatalError(f"no to {text}", details=text)


@workflow
async def plain(text: str) -> str:
    return await echo(text)


@workflow
async def failing(text: str) -> str:
    return await refuse(text)


@workflow(signals=[approve, other])
async def asking() -> str:
    state.on(lambda: "asking")
    return await approve.receive()


@workflow(signals=[approve])
async def hooked(token: str) -> str:
    hook = approve.hook(token)
    return f"{await hook.receive()} by {hook.sender.name}"


@workflow
async def sleeping() -> None:
    await sleep("1 day")
