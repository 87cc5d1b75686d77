"""`make demo`: a refund survives kill -9 and is paid once. Then deadlines stop a chain of agents.

Everything runs on free ports of this machine, in a temporary folder, and is gone afterwards.
"""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import agent_chain_demo

from retoma import RetomaError, RunStatus, SyncClient
from retoma_server.embedded import EmbeddedPostgres

HERE = Path(__file__).parent
PYTHON = sys.executable
RETOMA = [PYTHON, "-m", "retoma_server"]
ORDER = "A-1042"
TICKET = json.dumps({"order_id": ORDER, "message": "Charged twice"})


class Program:
    """A process in the background, with its output in a file."""

    def __init__(self, stack: ExitStack, log: Path, env: dict[str, str], *command: Any) -> None:
        self.command, self.log, self.env = [str(word) for word in command], log, env
        self.start()
        stack.callback(self.kill)

    def start(self) -> None:
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


def refund(folder: Path, stack: ExitStack) -> None:
    heading("1. Start Postgres, a Retoma server, a worker and a payments service")
    postgres = stack.enter_context(EmbeddedPostgres(folder / "postgres"))
    port, http_port, payments_port = free_ports(3)
    address, payments_url = f"127.0.0.1:{port}", f"http://127.0.0.1:{payments_port}"
    env = {name: value for name, value in os.environ.items() if not name.startswith("RETOMA_")}
    env |= {
        "RETOMA_DATABASE_URL": postgres.url,
        "RETOMA_ADDRESS": address,
        "RETOMA_PATIENCE": "60s",
        "RETOMA_LEASE": "3s",  # how soon a killed worker is missed
        "PAYMENTS_URL": payments_url,
    }
    programs = {
        name: Program(stack, folder / f"{name}.log", env, *command)
        for name, command in {
            "payments": [PYTHON, HERE / "payments.py", payments_port],
            "server": [*RETOMA, "server", "--port", port, "--http-port", http_port],
            "worker": [*RETOMA, "worker", HERE / "refund_agent.py"],
        }.items()
    }
    client = stack.enter_context(SyncClient(address, token="", namespace="default", tls=False))
    run = client.run(ORDER)

    def until(check: Callable[[], Any]) -> Any:
        while True:
            for name, program in programs.items():
                if program.process.poll() is not None:
                    sys.exit(f"The {name} has ended:\n{program.log.read_text()}")
            with suppress(OSError):
                if value := check():
                    return value
            time.sleep(0.1)

    def retoma(*words: str) -> None:
        print(f"$ retoma {shlex.join(words)}", flush=True)
        subprocess.run([*RETOMA, *words], env=env, stdin=subprocess.DEVNULL, check=True)

    until(lambda: "working" in programs["worker"].log.read_text() and fetch_ledger(payments_url))
    print(f"The console is at http://127.0.0.1:{http_port} while this runs.")

    heading("2. A ticket comes in. The agent proposes a refund, and waits two days for a person")
    retoma("start", "refund_agent", TICKET, "--id", ORDER)
    until(lambda: (now := run.describe()).closed_at or "signal 'approve'" in now.explanation)
    if run.describe().status != RunStatus.RUNNING:
        retoma("show", ORDER)
        sys.exit("No refund was proposed. Unset ANTHROPIC_API_KEY to use a fixed rule instead.")
    plan = next(event.payload for event in run.history() if event.kind == "result")
    print(f"Proposal: {plan['amount_cents'] / 100:.2f} EUR, {plan['reason']!r}")
    print(f"Proposed by: {plan['proposed_by']}")
    if not os.environ.get("ANTHROPIC_API_KEY"):
        print("(Set ANTHROPIC_API_KEY to have a model propose it.)")
    print(run.describe().explanation)

    heading("3. Kill the server and the worker, and start new ones")
    for name in ("server", "worker"):
        print(f"$ kill -9 {programs[name].process.pid}  # the {name}")
        programs[name].kill()
    for name in ("server", "worker"):
        programs[name].start()
    until(lambda: programs["worker"].log.read_text().count("working") > 1)
    print(f"Both are back. {run.describe().explanation}")

    heading("4. A person decides")
    approved = ask("Approve the refund?")
    retoma("signal", ORDER, "approve", json.dumps({"approved": approved}))
    until(lambda: run.describe().closed_at)

    heading("5. The timeline")
    if approved:
        print("The payments service takes the first call's money, and answers 503.")
    retoma("show", ORDER)
    ledger = fetch_ledger(payments_url)
    calls, refunds = ledger["calls"], ledger["refunds"]
    print(f"\nCalls to the payments service: {len(calls)}. Idempotency keys: {len(set(calls))}.")
    print(f"Refunds paid: {len(refunds)}", *map(json.dumps, refunds))
    if len(refunds) != int(approved):
        sys.exit("That is not what was decided.")


def ask(question: str) -> bool:
    if not sys.stdin.isatty():
        print(f"{question} Yes, since there is no terminal to ask.")
        return True
    while True:
        try:
            answer = input(f"{question} [Y/n] ").strip().lower()
        except EOFError:
            return False
        if answer in ("", "y", "yes", "n", "no"):
            return not answer.startswith("n")


def fetch_ledger(url: str) -> Any:
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(f"{url}/refunds", timeout=30) as response:
        return json.load(response)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def heading(text: str) -> None:
    print(f"\n\033[1m{text}\033[0m" if sys.stdout.isatty() else f"\n== {text}", flush=True)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that this cleans up too
    with tempfile.TemporaryDirectory(prefix="retoma-demo-") as folder, ExitStack() as stack:
        refund(Path(folder), stack)
    heading("6. Deadlines that reach the end of a chain of agents")
    agent_chain_demo.main()


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except RetomaError as error:
        sys.exit(f"error: {error}")
