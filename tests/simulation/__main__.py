"""Run seeds of the simulation: `python -m tests.simulation FIRST [COUNT]`."""

import argparse
import gc
import json
import multiprocessing
import os
import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial

from google.protobuf.text_format import MessageToString

from retoma.v1.storage_pb2 import Item
from tests.simulation.mutants import MUTANTS
from tests.simulation.stories import STORIES
from tests.simulation.world import simulate


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int, nargs="?", default=1)
    parser.add_argument("--jobs", type=int, default=1, help="how many processes share the seeds")
    parser.add_argument("--mutant", choices=MUTANTS, help="put this bug in")
    parser.add_argument("--story", choices=STORIES, help="play only this story, in every seed")
    parser.add_argument("--keep-going", action="store_true", help="do not stop at a failure")
    parser.add_argument("--show", metavar="RUN", help="print this run's history and open items")
    options = parser.parse_args()
    counts, digests, failed = Counter(), {}, []
    seeds = range(options.first, options.first + options.count)
    # Collecting garbage once a seed is quicker, and finalizers then run at no chance moment.
    gc.freeze()
    gc.disable()
    with ExitStack() as stack:
        if options.mutant:
            stack.enter_context(MUTANTS[options.mutant]())
        each = map
        if options.jobs > 1:
            # Forked, so that each process has the mutant.
            each = stack.enter_context(multiprocessing.get_context("fork").Pool(options.jobs)).imap
        for seed, violations, digest, happened in each(partial(run, options), seeds):
            counts.update(happened)
            digests[seed] = digest
            if violations:
                failed.append(seed)
                print(f"seed {seed}: {violations[0]}", file=sys.stderr, flush=True)
                if not options.keep_going:
                    break
    # A seed that fails without the mutant says nothing about it.
    anyway = [seed for seed in failed if run(options, seed)[1]] if options.mutant else []
    summary = {"failed": failed, "fail anyway": anyway, "counts": counts, "digests": digests}
    print(json.dumps(summary))
    return bool(failed)


def run(options, seed):
    gc.collect()
    outcome = simulate(seed, options.story)
    if options.show:
        show(outcome.witness, options.show)
    return seed, outcome.violations, outcome.digest, outcome.counts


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
