"""Importing a module here registers its workloads, which run in that order.

A workload for Retoma alone gives a count for `retoma` only. It finds the SDK's client at
`trial.adapter.client`, and the database and process ids in `trial.target`. Its workflows go in
`adapters/retoma_app.py`, or in `adapters/retoma_extra_app.py` if it starts workers of its own.
Peers' clients load this package too: import Retoma inside functions.
"""

from ..measuring import WORKLOADS
from . import compared

# isort: split
from . import (
    agents,
    budgets,
    bulk,
    chats,
    console,
    deadlines,
    footprint,
    growth,
    lengths,
    memory,
    million,
    moving,
    searches,
    servers,
    sharing,
    soak,
    streams,
)

__all__ = [
    "WORKLOADS",
    "agents",
    "budgets",
    "bulk",
    "chats",
    "compared",
    "console",
    "deadlines",
    "footprint",
    "growth",
    "lengths",
    "memory",
    "million",
    "moving",
    "searches",
    "servers",
    "sharing",
    "soak",
    "streams",
]
