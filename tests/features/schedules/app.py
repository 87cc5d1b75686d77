from retoma import Signal, other_run, sleep, workflow

never = Signal("never")


@workflow
async def report(topic: str) -> str:
    return f"report on {topic}"


@workflow
async def endless() -> None:
    await never.receive()


@workflow
async def napping(seconds: int) -> None:
    await sleep(seconds)


@workflow
async def releasing(run_id: str) -> None:
    await other_run(run_id).signal(never)


async def runs_of(client, schedule_id):
    """Oldest first."""
    return [run async for run in client.runs(labels={"schedule": schedule_id})][::-1]
