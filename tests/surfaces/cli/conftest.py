import pytest
from structlog.testing import capture_logs

from retoma import RetomaError
from retoma_server.cli.app import build_app
from tests.support.processes import Finished
from tests.surfaces.cli import app


@pytest.fixture
async def retoma(served, capsys, monkeypatch):
    """Runs a client command in this process, which spares an interpreter's start for each."""
    await served.worker(app, build="one")
    monkeypatch.setenv("RETOMA_ADDRESS", served.main.address)
    monkeypatch.setenv("RETOMA_PATIENCE", "30")

    async def run(*words):
        capsys.readouterr()
        command, bound, _ = build_app().parse_args(list(map(str, words)), exit_on_error=False)
        try:
            status = await command(*bound.args, **bound.kwargs) or 0
        except RetomaError as error:
            return Finished(1, capsys.readouterr().out, str(error))
        return Finished(status, *capsys.readouterr())

    with capture_logs():  # the worker's would mix with a command's output
        yield run
