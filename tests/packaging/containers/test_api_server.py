"""A real Kubernetes API server takes the manifests, by the commands in docs/deploy.md.

There is no node and no controller, so no pod runs. test_rollouts.py runs them as processes.
"""

import json
import re
import secrets
import shlex
import subprocess
import time

import pytest

from retoma_server.embedded import conda
from tests.packaging.containers.manifests import built
from tests.support.paths import ROOT
from tests.support.processes import Process, free_port
from tests.support.tools import TOOLS

pytestmark = [pytest.mark.timeout(600), pytest.mark.xdist_group("kubernetes")]

STRICTLY = ("--validate=strict", "--warnings-as-errors")


def fetched(package, name):
    """Return conda-forge's program, and never PATH's: a kubectl there may be a cloud's wrapper."""
    conda.fetch(package, TOOLS / package)
    return TOOLS / package / "bin" / name


@pytest.fixture(scope="module")
def api_server(tmp_path_factory):
    """A function that runs kubectl against an API server on loopback."""
    folder, token, port = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(), free_port()
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    etcd = [
        fetched("etcd", "etcd"),
        f"--data-dir={folder}/etcd",
        f"--initial-cluster=default={peers}",
    ]
    etcd += [f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"]
    etcd += [f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"]

    (folder / "tokens").write_text(f"{token},tester,1,system:masters\n")
    key = folder / "accounts.key"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    server = [fetched("kubernetes-server", "kube-apiserver"), f"--etcd-servers={clients}"]
    server += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"]
    # It would refuse to publish a loopback address as its own endpoint.
    server += ["--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"]
    server += [f"--cert-dir={folder}", f"--token-auth-file={folder}/tokens"]
    server += [f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"]
    server += ["--service-account-issuer=tests", "--authorization-mode=RBAC"]

    client = [fetched("kubernetes-client", "kubectl"), f"--server=https://127.0.0.1:{port}"]
    client += [f"--token={token}", f"--certificate-authority={folder}/apiserver.crt"]

    def kubectl(*words, stdin=""):
        # With no variables but this one, it finds no configuration of a real cluster.
        options = {"env": {"HOME": str(folder)}, "cwd": ROOT, "capture_output": True, "text": True}
        return subprocess.run([*client, *words], input=stdin, **options)

    running = [Process(etcd, folder / "etcd.log"), Process(server, folder / "server.log")]
    try:
        for process in running:
            process.spawn()
        while kubectl("get", "--raw=/readyz").returncode:
            for process in running:
                assert process.alive, process.log[-3000:]
            time.sleep(1)
        yield kubectl
    finally:
        for process in running:
            process.kill()


@pytest.fixture
def kubectl(api_server):
    """The same in a new namespace at the restricted Pod Security level, giving what it prints."""
    namespace = f"test-{secrets.token_hex(4)}"

    def kubectl(*words, stdin=""):
        done = api_server(f"--namespace={namespace}", *words, stdin=stdin)
        if done.returncode:
            raise Refused(done.stderr)
        return done.stdout

    kubectl("create", "namespace", namespace)
    levels = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
    kubectl("label", "namespace", namespace, *levels)
    kubectl("create", "serviceaccount", "default")
    return kubectl


class Refused(Exception):
    """Holds what kubectl said when it failed."""


def documented(heading):
    """Return the words of each kubectl command under a heading of docs/deploy.md."""
    section = (ROOT / "docs/deploy.md").read_text().split(f"# {heading}\n")[1].split("\n#")[0]
    lines = re.findall(r"^kubectl (.*)", section.replace("\\\n", ""), re.MULTILINE)
    assert lines
    return list(map(shlex.split, lines))


def follow(kubectl, heading):
    for words in documented(heading):
        if words[0] == "apply":
            kubectl(*words, *STRICTLY)
        elif words[0] == "rollout":
            kubectl("get", words[2])  # it would never finish, but what it names must exist
        elif words[0] == "wait" and "--for=delete" not in words:
            kubectl("get", words[1])
        else:
            kubectl(*words)


def pod_from(workload):
    template = json.loads(json.dumps(workload["spec"]["template"]))
    template["metadata"]["name"] = workload["metadata"]["name"]
    return {"apiVersion": "v1", "kind": "Pod", **template}


def test_the_documented_commands_install_and_upgrade(kubectl):
    def found(kinds):
        items = json.loads(kubectl("get", kinds, "--output=json"))["items"]
        return {(it["kind"], it["metadata"]["name"]): it for it in items}

    follow(kubectl, "Installing")
    assert found("deployments,jobs,services,poddisruptionbudgets").keys() == built().keys()
    keys = set(re.findall(r'"secretKeyRef": {"key": "(.*?)"', json.dumps([*built().values()])))
    assert found("secrets")["Secret", "retoma"]["data"].keys() == keys

    def servers():
        return found("deployments")["Deployment", "retoma-server"]["spec"]["replicas"]

    [before] = found("jobs").values()
    follow(kubectl, "Upgrading from 0.1.0")
    assert servers() == 0
    follow(kubectl, "Upgrading")
    [after] = found("jobs").values()
    assert after["metadata"]["uid"] != before["metadata"]["uid"]
    assert servers() == 3


def test_each_pod_is_admitted_at_the_restricted_level(kubectl):
    pods = [pod_from(it) for it in built().values() if "template" in it["spec"]]
    assert len(pods) == 4
    for pod in pods:
        kubectl("create", "--filename=-", *STRICTLY, stdin=json.dumps(pod))


def test_a_misspelt_field_and_a_pod_that_may_be_root_would_be_refused(kubectl):
    text = json.dumps(pod_from(built()["Deployment", "retoma-server"]))
    for right, wrong, reason in (
        ("readinessProbe", "readynessProbe", "unknown field"),
        ('"runAsNonRoot": true', '"runAsNonRoot": false', "violates PodSecurity"),
    ):
        with pytest.raises(Refused, match=reason):
            kubectl("create", "--filename=-", *STRICTLY, stdin=text.replace(right, wrong))


def test_applying_the_keda_overlay_again_keeps_the_number_of_workers(kubectl):
    objects = dict(built("keda"))
    # Only a cluster with KEDA knows this kind.
    target = objects.pop(("ScaledObject", "retoma-worker"))["spec"]["scaleTargetRef"]["name"]
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects.values())})
    kubectl("apply", "--filename=-", *STRICTLY, stdin=text)
    kubectl("scale", f"deployment/{target}", "--replicas=7")
    kubectl("apply", "--filename=-", *STRICTLY, stdin=text)
    assert kubectl("get", f"deployment/{target}", "--output=jsonpath={.spec.replicas}") == "7"
