"""The OpenAPI document types what workers have registered."""

import json
import re
import shutil
from pathlib import Path

import httpx
import jsonschema_rs
import pytest

from retoma_server.web.rest import openapi
from retoma_server.web.rest.components import Components
from tests.surfaces.browsers import desk, recipe, typed
from tests.surfaces.web.conftest import TOKENS

API = "/api/v1"
DOCUMENT = f"{API}/openapi.json"


@pytest.mark.timeout(600)
async def test_right_calls_compile_and_work_and_wrong_ones_do_not_compile(served, http, node):
    await served.worker(typed, desk)
    (node.folder / "retoma.json").write_text((await http.get(DOCUMENT)).text)
    (node.folder / "docs.ts").write_text(recipe.block_in("ts"))
    shutil.copy(Path(__file__).with_name("calls.ts"), node.folder)

    await node.run("node_modules/.bin/openapi-typescript", "retoma.json", "-o", "retoma.ts")
    options = ["--strict", "--module", "nodenext", "--target", "es2022", "--skipLibCheck"]
    await node.run("node_modules/.bin/tsc", *options, "calls.ts", "docs.ts")

    printed = await node.run("calls.js", served.main.http_url)
    assert json.loads(printed) == ["order/1", "B", "b", 2, 1, 5, 7, 201, 200]


async def test_calls_fit_their_types_and_only_runs_of_their_workflow(served, http):
    await served.worker(typed)
    response = await http.get(DOCUMENT)
    document = response.json()

    def fits(part, value):
        schema = part["content"]["application/json"]["schema"]
        return jsonschema_rs.is_valid({**schema, "components": document["components"]}, value)

    async def call(verb, path, body=None):
        operation = document["paths"][f"{API}/workflows/{path}"][verb]
        answer = await http.request(verb, f"{API}/workflows/{path}".format(id="1"), json=body)
        assert body is None or fits(operation["requestBody"], body) == answer.is_success
        assert fits(
            operation["responses"][str(answer.status_code) if answer.is_success else "default"],
            answer.json(),
        )
        return answer

    order = {"sku": "A", "giftNote": ""}
    for wrong in (
        {"order": {"sku": 1}},
        {"order": order, "rsh": True},
        {"rush": True},
        {"": order},
    ):
        assert (await call("post", "buy/runs", {"id": "1", "args": wrong})).is_client_error
    for args, status in (
        ({"rush": True, "order": order}, 201),
        ({"order": order, "rush": True}, 200),
    ):
        assert (await call("post", "buy/runs", {"id": "1", "args": args})).status_code == status
    assert (await call("post", "buy/runs/{id}/updates/grow", {"label": ""})).json()["result"] == 1
    assert (await call("post", "buy/runs/{id}/signals/note", 1)).status_code == 422
    await call("post", "buy/runs/{id}/signals/close", True)
    assert (await call("get", "buy/runs/{id}/result")).json()["result"]["label"] == "A"
    other = await call("get", "idle/runs/{id}/result")
    assert other.status_code == 404 and "not a run of workflow 'idle'" in other.text
    two = await http.post(f"{API}/workflows/idle/runs", json={"workflow": "buy"})
    assert two.status_code == 400

    schemas = document["components"]["schemas"]
    assert all(re.fullmatch(r"[\w.-]+", name, re.ASCII) for name in schemas)
    ids = [it["operationId"] for path in document["paths"].values() for it in path.values()]
    assert len(ids) == len(set(ids))
    assert set(re.findall(r'"(x-[^"]*|\$defs|internal_flag)"', response.text)) == {"x-ref"}
    assert "default" in schemas["buy.Order"]["properties"]


async def test_a_result_has_the_fields_that_its_type_says(served, http):
    await served.worker(typed)
    document = (await http.get(DOCUMENT)).json()

    def response_of(path):
        response = document["paths"][f"{API}/workflows/{path}"]["post"]["responses"]["200"]
        return response["content"]["application/json"]["schema"]

    for name, given in (
        ("charge", {"amountCents": 5, "cardId": "c"}),
        ("receipt", {"cardId": "c"}),
        ("receipt", {"cardId": "c", "fee": {"fee_cents": 1}}),
    ):
        ended = (await http.post(f"{API}/workflows/{name}/execute", json={"args": [given]})).json()
        schema = response_of(f"{name}/execute")
        assert jsonschema_rs.is_valid({**schema, "components": document["components"]}, ended)
        model = schema["properties"]["result"]["$ref"].rpartition("/")[2]
        assert set(ended["result"]) <= set(document["components"]["schemas"][model]["properties"])

    of_run, of_update = map(response_of, ("charge/execute", "charge/runs/{id}/updates/echo"))
    assert of_update["properties"]["result"] == of_run["properties"]["result"]


async def test_types_are_shown_only_to_those_who_may_read_the_namespace(cluster):
    roles = {"root": "admin", "ana": "approver", "vera": "viewer", "ben": "admin"}
    entries = [f"{name}:{role}:{TOKENS[name]}" for name, role in roles.items()]
    entries[-1] = f"other/{entries[-1]}"
    server = await cluster.server(auth=True, bootstrap_tokens=",".join(entries))
    await cluster.worker(typed, client=await cluster.connect(server, token=TOKENS["root"]))

    async with httpx.AsyncClient(base_url=server.http_url, trust_env=False, timeout=50) as http:

        async def get(token, **headers):
            return await http.get(DOCUMENT, headers={"Authorization": f"Bearer {token}"} | headers)

        assert f"{API}/workflows/buy/runs" in (await get(TOKENS["vera"])).json()["paths"]
        for response in (
            await http.get(DOCUMENT),
            await get(TOKENS["ana"]),
            await get(TOKENS["ben"]),
        ):
            assert response.json() == openapi.document()
        assert (await get(TOKENS["ben"], **{"Retoma-Namespace": "default"})).status_code == 403
        assert (await get("revoked")).status_code == 401


@pytest.mark.parametrize(
    "text", ["", "{", "true", '{"$ref": "#/$defs/Gone"}', '{"$ref": "other.json"}', '{"anyOf": 1}']
)
def test_a_schema_that_cannot_be_followed_takes_anything(text):
    assert Components({}).add("owner", text) == {}


async def test_a_key_means_the_same_start_under_either_path(served, http):
    await served.worker(typed)
    key = {"Idempotency-Key": "k"}
    plain = await http.post(f"{API}/runs", json={"workflow": "idle"}, headers=key)
    named = await http.post(f"{API}/workflows/idle/runs", json={}, headers=key)
    assert named.json()["id"] == plain.json()["id"]
