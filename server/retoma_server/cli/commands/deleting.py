"""Implements `retoma delete`, which removes an ended run."""

from retoma_server.cli.connecting import LOCAL, Connect
from retoma_server.cli.output.terminal import say


async def delete(id: str, /, *, connect: Connect = LOCAL) -> None:
    """Delete an ended run and its history for good. Its id can then be used again.

    Parameters
    ----------
    id
        The run's id.
    """
    async with connect.client() as client:
        await client.run(id).delete()
    say(f"Deleted run {id!r}.")
