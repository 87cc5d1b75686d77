"""Measure Retoma and its peers back to back on loopback, verifying every result."""

import argparse
import json
import os
import platform
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from . import report
from .install import TOOLS, install
from .measuring import Stopwatch
from .processes import BenchError, Processes
from .systems import SYSTEMS
from .workloads import WORKLOADS

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    for flag, known, default in [
        ("--systems", SYSTEMS, "retoma,restate,dbos,temporal"),
        ("--workloads", WORKLOADS, "A,B,C,D,E,F,streams"),
    ]:
        text = f"comma-separated, from {', '.join(known)} (default: {default})"
        parser.add_argument(flag, type=names_from(known), default=default, help=text)
    parser.add_argument("--passes", type=int, help="default: 3, or 1 with --quick")
    parser.add_argument("--quick", action="store_true", help="tiny counts: a check, not a measure")
    parser.add_argument(
        "--json", type=Path, default=TOOLS / "results.json", help="default: %(default)s"
    )
    arguments = parser.parse_args()
    if arguments.passes is None:
        arguments.passes = 1 if arguments.quick else 3
    if arguments.passes < 1:
        parser.error("--passes must be at least 1")
    if arguments.json.is_dir():
        parser.error(f"--json needs a file, and {arguments.json} is a directory")
    return arguments


def names_from(known):
    def parse(text):
        wanted = {name.strip().lower() for name in text.split(",")}
        if unknown := wanted - {name.lower() for name in known}:
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(known)}")
        return [name for name in known if name.lower() in wanted]

    return parse


def measure(name, workloads, quick):
    """One pass of one system, started afresh. Its files are kept only if it fails."""
    system = SYSTEMS[name]
    workloads = [w for w in workloads if system.engine in WORKLOADS[w].counts]
    outcome = {"figures": {}, "seconds": {}}
    if not workloads:
        return outcome
    # Not /tmp, which is often memory, where a sync costs nothing.
    directory = Path(tempfile.mkdtemp(prefix=f"retoma-bench-{name}-", dir="/var/tmp"))
    directory.chmod(0o711)  # Started by root, Postgres runs as another user.
    output = directory / "outcome.json"
    try:
        with ExitStack() as stack, Processes(directory) as processes:
            target = asdict(system.start(stack, processes))
            job = {"target": target, "workloads": workloads, "quick": quick, "output": str(output)}
            driver = f"{__package__}.driver"
            processes.start("client", system.python, "-m", driver, json.dumps(job))
            processes.wait_for_exit("client", 90 + sum(WORKLOADS[w].timeout for w in workloads))
    except BenchError as error:
        outcome["error"] = f"{error}\nAll logs are in {directory}"
    finally:
        if output.exists():
            outcome |= json.loads(output.read_text())
        if "error" not in outcome:
            shutil.rmtree(directory)
    return outcome


def stop_once(number, _frame):
    for other in STOP_SIGNALS:  # A second Ctrl-C must not cut the clean-up short.
        signal.signal(other, lambda *_: None)
    sys.exit(128 + number)


def main():
    arguments = parse_arguments()
    for number in STOP_SIGNALS:
        signal.signal(number, stop_once)
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    pins = install({SYSTEMS[name].engine for name in arguments.systems})

    # Systems take turns within each pass, so that a drift in the machine's speed meets them all.
    passes = {name: [] for name in arguments.systems}
    for number in range(1, arguments.passes + 1):
        for name, outcomes in passes.items():
            watch = Stopwatch()
            outcomes.append(outcome := measure(name, arguments.workloads, arguments.quick))
            state = f"FAILED: {outcome['error']}" if "error" in outcome else "verified"
            print(f"Pass {number}, {name}, {watch.seconds:.0f} s: {state}", file=sys.stderr)

    summary = report.summarise(passes)
    setup = {
        "quick": arguments.quick,
        "platform": platform.platform(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "peers": pins,
    }
    arguments.json.write_text(json.dumps(setup | summary | {"passes": passes}, indent=2) + "\n")
    print(f"\n{report.table(summary)}\n")
    print(f"Medians of passes: {arguments.passes}. A ratio is that figure divided by Retoma's.")
    if "temporal" in passes:
        print("Temporal is its development server on SQLite, not a production deployment.")
    if arguments.quick:
        print("--quick only checks that everything works: these figures mean nothing.")
    print(f"Every pass is in {arguments.json}")
    return any("error" in outcome for outcomes in passes.values() for outcome in outcomes)


if __name__ == "__main__":
    try:
        sys.exit(int(main()))
    except BenchError as error:
        sys.exit(str(error))
