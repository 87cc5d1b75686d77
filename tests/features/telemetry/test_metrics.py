import json
import re

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from retoma import InvalidArgument, Retry, activity, activity_info, sleep, step, workflow
from retoma_server.engine.config import Config
from tests.support.paths import ROOT
from tests.support.processes import free_port
from tests.support.waiting import until, until_status


@activity(retry=Retry(first_delay=0))
async def flaky() -> None:
    assert activity_info().attempt > 1


@workflow
async def busy(name: str) -> None:
    await flaky()
    await step(name, lambda: None)
    await sleep(0.01)


@workflow
async def exits() -> None:
    raise SystemExit


async def scrape(*urls):
    async with httpx.AsyncClient(trust_env=False) as http:
        texts = [(await http.get(f"{url}/metrics")).text for url in urls]
    return {
        (sample.name, *sample.labels.values()): sample.value
        for text in texts
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


@pytest.mark.slow
async def test_metrics_count_what_happened_and_are_all_that_alerts_and_docs_name(cluster):
    await cluster.start(engine=Config(lease=3))
    port, client = free_port(), cluster.client
    await cluster.worker(busy, flaky, exits, metrics=port)
    await client.execute(busy, "a-users-name", id="a-users-id")
    await client.start("a-users-workflow")
    await until_status(await client.start(exits), "blocked")
    urls = cluster.main.http_url, f"http://127.0.0.1:{port}"

    async def surveyed():
        found = await scrape(*urls)
        return found[("retoma_blocked_runs",)] and found["retoma_queued", "turn"] and found

    found = await until(surveyed, pause=0.2)
    assert found[("retoma_runs_started_total",)] == 3
    assert found["retoma_runs_ended_total", "completed"] == 1
    assert found[("retoma_blocked_runs",)] == found["retoma_queued", "turn"] == 1
    assert found[("retoma_workers",)] == found[("retoma_database_up",)] == 1
    for labels in ("flaky", "failed"), ("flaky", "succeeded"), ("(inline)", "succeeded"):
        assert found["retoma_worker_attempt_seconds_count", *labels] == 1
    assert "a-users" not in str(found)

    rules = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())["groups"][0]
    dashboard = json.loads((ROOT / "deploy/grafana/dashboards/retoma.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    expressions = " ".join(each["expr"] for each in rules["rules"] + targets)
    names = {key[0] for key in found}
    assert set(re.findall(r"\b(?:retoma|process)_\w+", expressions)) - names == set()
    families = {re.sub(r"_(bucket|count|sum)$", "", name) for name in names}
    families = {name for name in families if re.match(r"retoma_(?!.*_created$)", name)}
    assert set(re.findall(r"`(retoma_\w+)", (ROOT / "docs/telemetry.md").read_text())) == families


async def test_a_taken_metrics_port_is_refused(served):
    with pytest.raises(InvalidArgument, match="metrics cannot be served"):
        await served.worker(busy, metrics=served.main.http_port)
