RESET = object()


async def read(stream, into=None):
    """All of a stream. `into` keeps what came before an error."""
    chunks = [] if into is None else into
    async for chunk in stream:
        chunks.append(chunk)
    return chunks


def values(chunks):
    return [RESET if chunk.reset else chunk.value for chunk in chunks]
