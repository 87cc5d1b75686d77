from pydantic import BaseModel, field_validator

from retoma import HookTaken, Signal, activity, workflow
from tests.support.waiting import until


class Decision(BaseModel):
    approved: bool
    comment: str = ""

    @field_validator("comment")
    @classmethod
    def is_polite(cls, comment):
        if comment.isupper():
            raise ValueError("do not shout")
        return comment


approve = Signal("approve", Decision)
go = Signal("go")
YES, NO = Decision(approved=True), Decision(approved=False)
SHOUT = {"approved": False, "comment": "NO"}

told: list[str] = []


@activity
async def tell(token: str) -> None:
    told.append(token)


@workflow(signals=[go])
async def review(tokens: list[str], expires: float = 3600, allow: list[str] | None = None) -> list:
    """Asks under the first token that is free."""
    refusals = []
    for token in tokens:
        try:
            hook = approve.hook(token, prompt="Well?", expires=expires, allow=allow)
        except HookTaken as taken:
            refusals.append(str(taken))
            continue
        await tell(token)
        if (decision := await hook.receive()) is None:
            return ["expired"]
        return [decision.approved, hook.sender.name, hook.sender.on_behalf_of]
    return refusals


async def questions(client, **options):
    return [question async for question in client.approvals(**options)]


async def until_asked(client, run):
    return (await until(lambda: questions(client, run_id=run.id)))[0]


async def rejections(run):
    return [str(event.error) for event in await run.history() if event.kind == "rejected"]
