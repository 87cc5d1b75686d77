"""Flags, their variables, and the settings that they stand for."""

import inspect
import json
import logging
import re
from dataclasses import fields

import pytest
import structlog

from retoma import Worker
from retoma._shared.durations import seconds
from retoma_server.cli.app import build_app
from retoma_server.cli.commands.serve import checked_settings
from retoma_server.cli.commands.work import Work
from retoma_server.cli.output.logs import Logs
from retoma_server.server import Settings
from tests.support.paths import ROOT


def parsed(*words):
    _, bound, _ = build_app().parse_args(list(words), exit_on_error=False)
    bound.apply_defaults()
    return bound.arguments


def test_without_flags_the_server_has_its_own_defaults():
    assert checked_settings(parsed("server")["flags"], "url") == Settings("url")


def test_a_flag_beats_its_variable(monkeypatch):
    monkeypatch.setenv("RETOMA_LEASE", "1m 30s")
    monkeypatch.setenv("RETOMA_HTTP_PORT", "1")
    monkeypatch.setenv("RETOMA_LISTEN", "false")
    monkeypatch.setenv("RETOMA_MAX_LABELS", "")
    monkeypatch.setenv("RETOMA_PORT", "tcp://10.0.0.1:7466")  # as Kubernetes sets it
    flags = parsed("server", "--http-port", "2", "--max-inbox-bytes", "1.5MiB")["flags"]
    settings = checked_settings(flags, "url")
    assert (settings.port, settings.http_port, settings.listen) == (7466, 2, False)
    assert settings.engine.lease == 90
    assert (settings.engine.limits.inbox_bytes, settings.engine.limits.labels) == (1572864, 32)


def test_the_workers_cache_size_is_not_the_servers(monkeypatch):
    monkeypatch.setenv("RETOMA_CACHE_SIZE", "5")
    assert checked_settings(parsed("server")["flags"], "url") == Settings("url")
    monkeypatch.setenv("RETOMA_SERVER_CACHE_SIZE", "7")
    engine = checked_settings(parsed("server", "--lost-server-grace", "1m")["flags"], "url").engine
    assert (engine.cache_size, engine.lost_server_grace) == (7, 60)


def test_variables_fill_flags_and_nothing_else(monkeypatch):
    monkeypatch.setenv("RETOMA_PAYLOAD", "false")
    monkeypatch.setenv("RETOMA_JSON", "1")
    monkeypatch.setenv("RETOMA_TOKEN", "secret")
    monkeypatch.setenv("RETOMA_LABEL", "a=1, b=2")
    monkeypatch.setenv("RETOMA_QUEUE_DEPTH", "5")
    resume, start = parsed("resume", "hook"), parsed("start", "flow")
    assert (resume["payload"], resume["json"], resume["connect"].token) == ("true", True, "secret")
    assert (start["args"], start["label"], start["queue"]) == ((), ["a=1", "b=2"], None)


def test_every_option_of_a_worker_is_a_flag_with_the_same_default():
    options = inspect.signature(Worker).parameters.values()
    defaults = {one.name: one.default for one in options if one.kind is one.KEYWORD_ONLY}
    flags = {field.name: field.default for field in fields(Work)}
    assert flags | {"grace": seconds(flags["grace"])} == defaults


def test_every_command_has_help_and_is_in_the_manual(capsys):
    manual = (ROOT / "docs" / "command-line.md").read_text()
    for name in (name for name in build_app() if not name.startswith("-")):
        build_app()([name, "--help"], result_action="return_value")
        assert f"Usage: retoma {name}" in capsys.readouterr().out
        assert re.search(rf"`(retoma )?{name}\b", manual), name


@pytest.mark.parametrize("form", ["text", "json"])
def test_logs_show_no_locals_and_pass_no_escapes(form, capsys, monkeypatch, request):
    before = structlog.get_config()
    request.addfinalizer(lambda: structlog.configure(**before))
    request.addfinalizer(lambda: logging.captureWarnings(False))
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    Logs(log_level="warning", log_format=form).configure()

    def fail(card):
        raise ValueError("declined \x1b[2J")

    for logger in (structlog.get_logger(), logging.getLogger("app")):
        logger.info("too little")
        try:
            fail("4242" * 2)
        except ValueError:
            logger.exception("it failed\x1b[2J")
    log = capsys.readouterr().err
    assert log.count("ValueError: declined") == 2
    assert not re.search("42424242|too little|\x1b", log)
    if form == "json":
        assert [json.loads(line)["level"] for line in log.splitlines()] == ["error", "error"]
