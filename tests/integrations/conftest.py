import pytest

from tests.integrations.provider import Provider


@pytest.fixture
async def provider(monkeypatch):
    """Models that are made from now on, as in `Agent("openai-chat:gpt-4o")`, call this."""
    async with Provider() as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        yield provider
