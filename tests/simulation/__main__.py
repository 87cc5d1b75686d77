"""Run seeds of the simulation: `python -m tests.simulation FIRST [COUNT]`."""

import argparse
import json
import os
import sys
from collections import Counter
from contextlib import nullcontext

from google.protobuf.text_format import MessageToString

from retoma.v1.storage_pb2 import Item
from tests.simulation.mutants import MUTANTS
from tests.simulation.world import simulate


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int, nargs="?", default=1)
    parser.add_argument("--mutant", choices=MUTANTS, help="put this bug in")
    parser.add_argument("--keep-going", action="store_true", help="do not stop at a failure")
    parser.add_argument("--show", metavar="RUN", help="print this run's history and open items")
    options = parser.parse_args()
    counts, digests, failed = Counter(), {}, []
    with MUTANTS[options.mutant]() if options.mutant else nullcontext():
        for seed in range(options.first, options.first + options.count):
            outcome = simulate(seed)
            counts.update(outcome.counts)
            digests[seed] = outcome.digest
            if options.show:
                show(outcome.witness, options.show)
            if outcome.violations:
                failed.append(seed)
                print(f"seed {seed}: {outcome.violations[0]}", file=sys.stderr, flush=True)
                if not options.keep_going:
                    break
    print(json.dumps({"failed": failed, "counts": counts, "digests": digests}))
    return bool(failed)


def show(witness, run_id):
    key = witness.tables.ids["default", run_id]
    items = [(Item.FromString(row.body), None) for row in witness.tables.runs[key].items.values()]
    for message, at in (*witness.histories[key], (witness.state_of(run_id), None), *items):
        print(at or "now", MessageToString(message, as_one_line=True), file=sys.stderr)


if __name__ == "__main__":
    # The order of a set of strings is fixed when Python starts.
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    sys.exit(main())
