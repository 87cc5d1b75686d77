"""The image, the compose services and the pods as processes, which needs no container engine."""

import asyncio
import json
import re
import subprocess
from functools import partial

import asyncpg
import httpx
import pytest
import yaml

from retoma import Unauthenticated
from retoma._shared.durations import seconds
from retoma_server.embedded.account import Account
from retoma_server.embedded.binaries import find_binaries
from tests.packaging.containers.image import build, instructions, is_ignored
from tests.packaging.containers.manifests import built, container_of, pod_of, variables_of
from tests.support.paths import ROOT
from tests.support.processes import free_port, run_cli
from tests.support.tools import program
from tests.support.waiting import until

pytestmark = [pytest.mark.timeout(600), pytest.mark.xdist_group("deploy")]

ADMIN, WORKER = "a" * 48, "w" * 48
WITH_TOKENS = {
    "RETOMA_ADMIN_TOKEN": ADMIN,
    "RETOMA_WORKER_TOKEN": WORKER,
    "POSTGRES_PASSWORD": "p@ss/w:rd#",
}


def compose_services(variables, *flags):
    command = [program("docker-compose"), "-f", ROOT / "deploy/docker-compose.yml", *flags]
    command += ["--env-file", "/dev/null", "config", "--format", "json"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


@pytest.fixture(scope="module")
def manifests():
    return built()


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return build(tmp_path_factory.mktemp("image"))


class Container:
    """Runs the image's programs with a service's variables. All addresses move to loopback."""

    def __init__(self, image, variables, moved):
        self._image, self._moved = image, moved
        self._env = {name: self._move(value) for name, value in (image.env | variables).items()}

    async def start(self, processes, arguments=(), entrypoint=None):
        command = map(self._move, [*(entrypoint or self._image.entrypoint), *arguments])
        return await processes.program(*command, env=self._env, cwd=self._image.workdir)

    async def passes(self, command):
        command = list(map(self._move, command))
        done = await run_cli(program=command, env=self._env, cwd=self._image.workdir)
        return done.status == 0

    def _move(self, text):
        if text in self._moved:
            return self._moved[text]
        text = re.sub(
            r"\b(server|(retoma-)?payments|retoma)(?=:74\d\d)|0\.0\.0\.0", "127.0.0.1", text
        )
        return re.sub(r"(?<![^: ])74\d\d\b", lambda port: self._moved[port[0]], text)


def new_ports():
    return {port: str(free_port()) for port in ("7466", "7467", "7468", "7480")}


async def until_healthy(process, check):
    async def healthy():
        assert process.alive, process.log
        return await check()

    await until(healthy, timeout=120, pause=0.3)


async def refund(client):
    ticket = {"order_id": "A-1042", "message": "Charged twice"}
    run = await client.start("refund_agent", ticket)
    await until(lambda: anext(client.approvals(run_id=run.id), None), pause=0.1)
    await run.signal("approve", {"approved": True})
    return await run.result()


def test_the_image_has_stages_and_no_root_and_is_sent_no_secret():
    verbs = [verb for verb, _ in instructions()]
    assert verbs.count("FROM") == 2
    assert int(dict(instructions())["USER"].partition(":")[0]) > 0
    assert all(map(is_ignored, [".git/config", "deploy/.env", "examples/.env", ".venv/bin/python"]))


def test_compose_publishes_on_loopback_and_keeps_monitoring_in_a_profile():
    assert compose_services({}).keys() == {"postgres", "server", "worker", "payments"}
    services = compose_services({}, "--profile", "monitoring")
    assert services.keys() - compose_services({}).keys() == {"prometheus", "grafana"}
    assert [it["type"] for it in services["postgres"]["volumes"]] == ["volume"]
    for service in services.values():
        assert service["healthcheck"]["test"]
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        for mount in service.get("volumes", ()):
            assert mount["type"] == "volume" or (ROOT / mount["source"]).exists()


@pytest.mark.parametrize("variables", [{}, WITH_TOKENS], ids=["open", "tokens"])
async def test_the_compose_services_refund_an_order(image, processes, shared_postgres, variables):
    services, postgres = compose_services(variables), shared_postgres[0]

    # What the postgres image does with its variables, but on the tests' cluster.
    given = services["postgres"]["environment"]
    user, name = (f"{given[key]}_{free_port()}" for key in ("POSTGRES_USER", "POSTGRES_DB"))
    connection = await asyncpg.connect(postgres.url)
    await connection.execute(f"CREATE ROLE {user} LOGIN PASSWORD '{given['POSTGRES_PASSWORD']}'")
    await connection.execute(f"CREATE DATABASE {name} OWNER {user} TEMPLATE template0")
    await connection.close()
    _, tool, *words = services["postgres"]["healthcheck"]["test"]
    tool = find_binaries(Account(), None) / tool
    assert (await run_cli(*words, program=[tool], env={"PGPORT": postgres.port})).status == 0

    ports = new_ports()
    address = f"127.0.0.1:{ports['7466']}"
    url = f"postgresql://{given['POSTGRES_USER']}@postgres:5432/{given['POSTGRES_DB']}"
    moved = ports | {url: f"postgresql://{user}@127.0.0.1:{postgres.port}/{name}"}
    running = []
    for service in (services["payments"], services["server"], services["worker"]):
        container = Container(image, service["environment"], moved)
        check = partial(container.passes, service["healthcheck"]["test"][1:])
        assert not variables or not await check()
        running.append(
            await container.start(processes, service["command"], service.get("entrypoint"))
        )
        await until_healthy(running[-1], check)

    assert await refund(processes.client(address, token=ADMIN if variables else "")) == "re_1"
    if variables:
        with pytest.raises(Unauthenticated):
            await refund(processes.client(address))

    scrape = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())
    async with httpx.AsyncClient(trust_env=False, timeout=30) as http:
        for job in scrape["scrape_configs"]:
            [target] = job["static_configs"][0]["targets"]
            where = f"http://127.0.0.1:{ports[target.partition(':')[2]]}/metrics"
            assert "retoma_" in (await http.get(where, headers={"Host": target})).text
    assert [await process.terminate() for process in reversed(running)] == [0, 0, 0]


def test_the_manifests_refer_to_each_other(manifests):
    server = manifests["Deployment", "retoma-server"]["spec"]
    labels, [container] = server["template"]["metadata"]["labels"], pod_of(server)["containers"]
    service = manifests["Service", "retoma"]["spec"]
    budget = manifests["PodDisruptionBudget", "retoma-server"]["spec"]
    assert service["selector"] == budget["selector"]["matchLabels"] == labels
    assert {it["targetPort"]: it["port"] for it in service["ports"]} == {
        it["name"]: it["containerPort"] for it in container["ports"]
    }
    for name in ("retoma-server", "retoma-worker"):
        spec = manifests["Deployment", name]["spec"]
        assert spec["replicas"] > 1
        assert spec["selector"]["matchLabels"] == spec["template"]["metadata"]["labels"]
        assert manifests["PodDisruptionBudget", name]["spec"]["selector"] == spec["selector"]


def test_all_workers_pay_through_one_process_which_alone_knows_the_keys(manifests):
    variables = {it["name"]: it for it in container_of("Deployment", "retoma-worker")["env"]}
    url = httpx.URL(variables["PAYMENTS_URL"]["value"])
    service, spec = (manifests[kind, url.host]["spec"] for kind in ("Service", "Deployment"))
    [port], [container] = service["ports"], pod_of(spec)["containers"]

    assert service["selector"] == spec["template"]["metadata"]["labels"]
    assert container["ports"] == [{"name": port["targetPort"], "containerPort": url.port}]
    assert port["port"] == url.port == int(container["command"][-1])
    assert variables_of(container, {})["PAYMENTS_HOST"] == "0.0.0.0"
    assert (spec["replicas"], spec["strategy"]) == (1, {"type": "Recreate"})


@pytest.mark.parametrize(
    ("name", "flag", "more"), [("server", "--drain", 15), ("worker", "--grace", 6)]
)
def test_a_pod_is_not_killed_while_it_drains(manifests, name, flag, more):
    pod = pod_of(manifests["Deployment", f"retoma-{name}"]["spec"])
    words = pod["containers"][0]["args"]
    assert seconds(words[words.index(flag) + 1], flag) + more < pod["terminationGracePeriodSeconds"]


async def test_the_pods_refund_an_order_across_two_servers(image, manifests, processes):
    secret = {"database-url": processes.database_url, "admin-token": ADMIN, "worker-token": WORKER}
    server, worker = (container_of("Deployment", f"retoma-{it}") for it in ("server", "worker"))
    payments = container_of("Deployment", "retoma-payments")
    named = {it["name"]: str(it["containerPort"]) for it in server["ports"]}

    async def replica():
        ports = new_ports()
        container = Container(image, variables_of(server, secret), ports)
        process = await container.start(processes, server["args"])
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            get = server[probe]["httpGet"]
            url = f"http://127.0.0.1:{ports[named[get['port']]]}{get['path']}"
            await until_healthy(process, partial(answers, url))
        return ports

    job = container_of("Job", "retoma-migrate")
    migration = Container(image, variables_of(job, secret), new_ports())
    assert await migration.passes([*image.entrypoint, *job["args"]])
    first, second = await asyncio.gather(replica(), replica())
    provider = Container(image, variables_of(payments, secret), first)
    await provider.start(processes, entrypoint=payments["command"])
    container = Container(image, variables_of(worker, secret), first)
    check = partial(container.passes, worker["startupProbe"]["exec"]["command"])
    await until_healthy(await container.start(processes, worker["args"]), check)
    address = f"127.0.0.1:{second[named['grpc']]}"
    assert await refund(processes.client(address, token=ADMIN)) == "re_1"
    with pytest.raises(Unauthenticated):
        await refund(processes.client(address))
    for name in ("retoma-server", "retoma-worker"):
        notes = manifests["Deployment", name]["spec"]["template"]["metadata"]["annotations"]
        assert await answers(f"http://127.0.0.1:{first[notes['prometheus.io/port']]}/metrics")


async def answers(url):
    async with httpx.AsyncClient(trust_env=False) as http:
        try:
            return (await http.get(url)).status_code == 200
        except httpx.TransportError:
            return False
