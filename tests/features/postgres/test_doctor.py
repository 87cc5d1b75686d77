"""`retoma doctor` against real databases, servers and a real proxy."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
import trustme
from structlog.testing import capture_logs

from retoma import sleep, workflow
from retoma._shared.methods import METHODS
from retoma_server.api import tokens
from retoma_server.cli.app import build_app
from retoma_server.cli.doctor.reaching import check_reach
from retoma_server.store.postgres.database import Database
from tests.faults.production.common import TALLY, doubling
from tests.faults.production.test_database_faults import set_clock
from tests.support.cluster import Cluster
from tests.support.hosted import PASSWORD
from tests.support.pgbouncer import is_listening, pgbouncer
from tests.support.processes import free_port, run_cli
from tests.support.proxy import Proxy
from tests.support.waiting import until, until_described, until_explained

VERIFIED = "sslmode=require&channel_binding=require"


class Report:
    def __init__(self, status, text):
        self.text, self.checks = text, json.loads(text)["checks"]
        self.faults = [it["check"] for it in self.checks if it["status"] == "fault"]
        assert status == int(bool(self.faults)) != json.loads(text)["ok"]
        assert all(it["remedy"] for it in self.checks if it["status"] in ("fault", "warning"))
        assert PASSWORD not in text

    def __getitem__(self, check):
        """The last finding of that name, as one line."""
        it = [it for it in self.checks if it["check"] == check][-1]
        return f"{it['status']}: {it['detail']} -> {it['remedy']}"


@pytest.fixture
def doctor(capsys):
    async def run(*words, hold="50ms"):
        capsys.readouterr()
        words = ["doctor", "--json", "--hold", hold, *map(str, words)]
        command, bound, _ = build_app().parse_args(words, exit_on_error=False)
        status = await command(*bound.args, **bound.kwargs)
        return Report(status, capsys.readouterr().out)

    with capture_logs():
        yield run


async def test_a_new_database_is_checked_and_left_empty(hosted, doctor):
    name = await hosted.tenant()
    report = await doctor("--no-server", "--database-url", hosted.url(name, VERIFIED))
    assert report.faults == ["durability"]  # the tests' own Postgres has fsync off
    for check in ("connect", "tls", "version", "encoding", "rights", "connections", "listen"):
        assert report[check].startswith("ok")
    assert "retoma migrate" in report["schema"]
    assert not await hosted.execute(
        "SELECT FROM pg_namespace WHERE nspname = 'retoma'", database=name
    )


@pytest.mark.parametrize(
    ("tenant", "change", "query", "check", "said"),
    [
        ({"database": "ENCODING 'LATIN1'"}, "", "", "encoding", "fault.*LATIN1.*-> Use one.*UTF8"),
        ({"role": "CONNECTION LIMIT 3"}, "", "", "connections", "fault.*allows 3.*raise"),
        ({"role": "CONNECTION LIMIT 5"}, "", "", "connections", "warning.*up to 4.*second server"),
        ({}, "ALTER DATABASE {} OWNER TO retoma", "", "rights", "fault.*CREATE SCHEMA retoma"),
        ({}, "CREATE SCHEMA retoma", "", "rights", "fault.*grant it USAGE"),
        ({}, "ALTER ROLE {} SET synchronous_commit = off", "", "durability", "fault.*synchronous_"),
        (
            {},
            "ALTER ROLE {} SET default_transaction_read_only = on",
            "",
            "connect",
            "fault.*primary",
        ),
        ({}, "", "sslmode=require", "tls", "warning.*verify-full"),
        ({}, "", "sslmode=verify-full", "connect", "fault.*->.*sslrootcert=FILE"),
        ({}, "", "gssencmode=require", "url", "fault.*Kerberos.*-> use sslmode"),
        ({}, "", "connection_limit=1", "url", "ok.*no effect: connection_limit"),
    ],
)
async def test_each_trouble_of_a_database(hosted, doctor, tenant, change, query, check, said):
    name = await hosted.tenant(**tenant)
    await hosted.execute(change.format(name) or "SELECT", database=name)
    report = await doctor("--no-server", "--database-url", hosted.url(name, query))
    assert re.match(said, report[check])


async def test_an_example_in_a_remedy_is_kept_whole(doctor):
    report = await doctor("--no-server", "--database-url", "localhost")
    assert re.match("fault.*-> it must look like .*'host=... user=... dbname=...'$", report["url"])


async def test_a_role_that_does_not_own_the_schema(hosted, doctor):
    owner, guest = await hosted.tenant(), await hosted.tenant()
    await Database(hosted.url(owner)).open()
    url = hosted.url(guest).replace(f"/{guest}?", f"/{owner}?")
    await hosted.execute(
        f"GRANT USAGE ON SCHEMA retoma TO {guest}",
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA retoma TO {guest}",
        database=owner,
    )
    assert (await doctor("--no-server", "--database-url", url))["rights"].startswith("ok")
    async with Cluster(url) as cluster:  # those rights are indeed enough
        await (await cluster.start()).worker(*TALLY)
        assert await cluster.client.execute(doubling, 2) == 4
    await hosted.execute(f"REVOKE DELETE ON retoma.inbox FROM {guest}", database=owner)
    assert "may not use inbox" in (await doctor("--no-server", "--database-url", url))["rights"]


@pytest.mark.programs
async def test_a_pooler(database_url, doctor, tmp_path):
    with pgbouncer(database_url, tmp_path) as pooled:
        report = await doctor("--no-server", "--database-url", pooled)
        assert "found" in report["pooler"]
        assert re.match("warning.*--listen-url", report["listen"])
        report = await doctor("--no-server", "--database-url", pooled, "--listen-url", database_url)
        assert report["listen"].startswith("ok")


async def test_a_healthy_server_needs_no_database_url(served, doctor):
    await served.worker(*TALLY)
    report = await doctor("--address", served.main.address)
    assert [(it["check"], it["status"]) for it in report.checks if it["status"] != "ok"] == [
        ("connect", "skipped")
    ]
    assert "16 MiB" in report["large message"]


async def test_unserved_work_and_a_wrong_clock(cluster, doctor):
    await set_clock(cluster.database_url, 600)
    await (await cluster.start()).worker(doubling)
    await until_explained(await cluster.client.start(doubling, 1), "Nobody is polling")
    report = await doctor("--address", cluster.main.address)
    assert report.faults == ["queues"]
    assert re.match("fault: activity 'double' on queue 'default' has 1 waiting", report["queues"])
    for check in ("clock", "server's clock"):
        assert re.match("warning.*10m behind.*NTP", report[check])


@pytest.mark.parametrize(
    ("name", "queue", "remedy"),
    [("nosuch", None, "Add it to an app"), ("doubling", "eu", "Start a worker that has it")],
)
async def test_work_that_no_worker_could_take_has_a_remedy(served, doctor, name, queue, remedy):
    await served.worker(*TALLY)
    await until_explained(await served.client.start(name, 1, queue=queue), "Nobody is polling")
    report = await doctor("--address", served.main.address)
    assert re.match(f"fault.*->.*{remedy}", report["queues"])


async def test_a_build_that_no_worker_has(served, doctor):
    @workflow(pinned=True)
    async def napping() -> None:
        await sleep(1000)

    worker = await served.worker(napping, build="old")
    run = await served.client.start(napping, id="nap")
    await until_described(run, lambda it: [step.kind for step in it.pending] == ["timer"])
    await served.stop(worker)
    report = await doctor("--address", served.main.address)
    assert re.match("fault: no worker has build 'old'.*'nap'", report["builds"])


async def test_each_address_is_checked(served, doctor, caplog):
    dead, http = f"127.0.0.1:{free_port()}", f"127.0.0.1:{served.main.http_port}"
    report = await doctor("--address", f"{dead},{http},{served.main.address}")
    faults = [(it["address"], it["detail"]) for it in report.checks if it["status"] == "fault"]
    assert faults == [
        (dead, f"port {dead.partition(':')[2]}: nothing listens there"),
        (http, "this port speaks HTTP/1, and passes no gRPC"),
    ]
    assert report["workers"].startswith("warning: none is live")
    logged = [it for it in caplog.records if it.name.startswith(("aiohttp", "retoma"))]
    assert {(it.levelname, it.exc_info) for it in logged} == {("WARNING", None)}
    assert "not valid HTTP/1.1" in caplog.text
    assert "handshake" in (await doctor("--address", served.main.address, "--tls", "true"))["tls"]
    assert (await doctor("--address", f"postgresql://u:{PASSWORD}@localhost")).faults == [
        "settings"
    ]


async def test_an_older_server_still_has_its_workers_checked(cluster, doctor, monkeypatch):
    older = {name: method for name, method in METHODS.items() if name != "Probe"}
    monkeypatch.setattr("retoma_server.rpc.handlers.METHODS", older)
    await (await cluster.start()).worker(*TALLY)
    report = await doctor("--address", cluster.main.address)
    assert re.match("warning.*upgrade the server", report["server"])
    assert report["workers"].startswith("ok: 1 live")


async def test_a_name_that_cannot_be_looked_up():
    # A label this long is refused before any resolver is asked.
    [finding] = await check_reach("x" * 70 + ".invalid", 7466, False)
    assert (finding.check, finding.status) == ("name", "fault")


async def test_tls_and_tokens(cluster, doctor, tmp_path):
    authority, root, pair = trustme.CA(), tmp_path / "root.pem", tmp_path / "pair.pem"
    authority.cert_pem.write_to_path(root)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pair)
    server = await cluster.server(auth=True, tls_cert=pair, tls_key=pair)
    secret = await tokens.create(server.engine.store.tokens, "eye", "viewer", "shop")
    at = "--address", server.address
    assert "pass --tls" in (await doctor(*at))["tls"]
    assert "not trusted" in (await doctor(*at, "--tls", "true"))["tls"]
    report = await doctor(*at, "--tls", root, "--token", f"rtm_{PASSWORD}")
    assert (report.faults, "retoma token create" in report["token"]) == (["token"], True)
    report = await doctor(*at, "--tls", root, "--token", secret)
    assert report.faults == []
    assert "viewer, in namespace 'shop'" in report["token"]
    assert secret not in report.text


@contextmanager
def nginx(directory, upstream, settings):
    program, port = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin"), free_port()
    assert program, "This test needs nginx: install your system's `nginx` package."
    temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (directory / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {} http { access_log off; "
        + "".join(f"{it}_temp_path {it}; " for it in temporary)
        + f"server {{ listen 127.0.0.1:{port} http2; "
        + f"location / {{ grpc_pass {upstream}; {settings} }} }} }}"
    )
    with subprocess.Popen(
        [program, "-p", directory, "-c", "nginx.conf", "-e", "stderr"]
    ) as process:
        try:
            yield port
        finally:
            process.kill()


@pytest.mark.programs
@pytest.mark.parametrize(
    ("settings", "troubles"),
    [
        ("client_max_body_size 0;", {}),
        ("", {"large message": "fault"}),
        (
            "client_max_body_size 0; grpc_read_timeout 1s;",
            {"long poll": "warning", "stream": "warning"},
        ),
    ],
)
async def test_what_a_proxy_breaks(served, doctor, tmp_path, settings, troubles):
    with nginx(tmp_path, served.main.address, settings) as port:
        await until(lambda: is_listening(port))
        report = await doctor("--address", f"127.0.0.1:{port}", hold="2s")
    path = [it for it in report.checks if it["area"] == "server" and it["status"] != "ok"]
    assert {it["check"]: it["status"] for it in path} == troubles
    assert all("nginx" in it["remedy"] for it in path)


@pytest.mark.slow
async def test_a_path_that_loses_silent_calls(served, doctor, monkeypatch):
    monkeypatch.setattr("retoma_server.cli.doctor.server._PATIENCE", 2)
    probe, holding = served.main.api._handlers["Probe"], []

    def watched(caller, request):
        holding.extend([True] * bool(request.hold))
        return probe(caller, request)

    async def forget():
        await until(lambda: len(holding) == 2)
        nat.black_hole()
        nat.heal()

    monkeypatch.setitem(served.main.api._handlers, "Probe", watched)
    monkeypatch.setattr("retoma_server.cli.doctor.server._LARGEST_PADDING", 1)
    monkeypatch.setattr("retoma_server.cli.doctor.server._LARGE_PATIENCE", 2)
    with Proxy(served.main.address) as nat:
        report, _ = await asyncio.gather(doctor("--address", nat.address, hold="1s"), forget())
    assert {"long poll", "stream"} <= set(report.faults)


@pytest.mark.slow
async def test_the_command_needs_no_unix_and_prints_remedies_but_no_password(hosted, served):
    url, addresses = hosted.url(hosted.name, VERIFIED), f"127.0.0.1:{free_port()},"
    done = await run_cli(
        *("doctor", "--address", addresses + served.main.address, "--hold", "0"),
        env={"RETOMA_DATABASE_URL": url},
        program=(sys.executable, "-m", "tests.platforms.without_unix"),
    )
    print(done.out, done.err)
    assert done.status == 1
    for text in ("the login is bound", "Remedy: start a server", "there and back", "Faults: 2."):
        assert text in done.out
    misplaced = await run_cli("doctor", url)
    assert (misplaced.status, "--database-url" in misplaced.err) == (2, True)
    assert PASSWORD not in done.out + done.err + misplaced.out + misplaced.err
