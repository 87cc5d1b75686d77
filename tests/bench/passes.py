"""One pass of one system: which workloads share a start, and going on after a failure."""

import json
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from .processes import BenchError, Processes
from .systems import SYSTEMS
from .workloads import WORKLOADS


class Turn(NamedTuple):
    name: str
    size: int
    timeout: float


def rounds(names):
    """Each compared workload is a round of its own. Those of Retoma alone share the last."""
    own = [
        name for name in names if len(WORKLOADS[name].counts) == 1 and not WORKLOADS[name].beside
    ]
    found = {name: [name] for name in names if name not in own and not WORKLOADS[name].beside}
    for name in names:
        if other := WORKLOADS[name].beside:
            found.setdefault(other, []).append(name)
    return [*found.values(), *[own] * bool(own)]


def plan(system, names, quick, soak_minutes=None):
    engine, turns = SYSTEMS[system].engine, []
    for workload in (WORKLOADS[name] for name in names if engine in WORKLOADS[name].counts):
        count, timeout = workload.count(engine, quick), workload.timeout
        if workload.name == "soak":  # Its count is in seconds.
            count = soak_minutes * 60 if soak_minutes else count
            timeout += count
        turns.append(Turn(workload.name, count, timeout))
    return turns


def measure(system, turns, quick):
    """A failed workload may leave load or damage behind, so the rest get a fresh system."""
    outcome = {"figures": {}, "seconds": {}, "errors": {}}
    shared = [turn for turn in turns if not WORKLOADS[turn.name].alone]
    for left in [shared, *([turn] for turn in turns if turn not in shared)]:
        while left:
            part, error = run_on_fresh_system(system, left, quick)
            outcome["figures"] |= part["figures"]
            outcome["seconds"] |= part["seconds"]
            del left[: len(part["seconds"])]
            if error:
                outcome["errors"][left.pop(0).name if left else "stopping"] = error
    return outcome


def run_on_fresh_system(name, turns, quick):
    """What the turns gave before any error, and that error. Files are kept only after one."""
    system, error = SYSTEMS[name], None
    flags = WORKLOADS[turns[0].name].server_flags
    # Not /tmp, which is often memory, where a sync costs nothing.
    directory = Path(tempfile.mkdtemp(prefix=f"retoma-bench-{name}-", dir="/var/tmp"))
    directory.chmod(0o711)  # Started by root, Postgres runs as another user.
    output = directory / "outcome.json"
    output.write_text(json.dumps({"figures": {}, "seconds": {}}))
    try:
        with ExitStack() as stack, Processes(directory) as processes:
            target = asdict(system.start(stack, processes, **({"flags": flags} if flags else {})))
            job = {"target": target, "workloads": turns, "quick": quick, "output": str(output)}
            driver = f"{__package__}.driver"
            processes.start("client", system.python, "-m", driver, json.dumps(job))
            processes.wait_for_exit("client", 90 + sum(turn.timeout for turn in turns))
    except Exception as failure:
        reason = failure if isinstance(failure, BenchError) else repr(failure)
        error = f"{reason}\nAll logs are in {directory}"
    finally:
        part = json.loads(output.read_text())
        if error is None:
            shutil.rmtree(directory)
    return part, error
