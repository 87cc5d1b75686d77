"""Importing a module here registers its workloads, which run in that order.

A workload for Retoma alone gives a count for `retoma` only. It finds the SDK's client at
`trial.adapter.client`, and the database and process ids in `trial.target`. Its workflows go in
`adapters/retoma_app.py`. Peers' clients load this package too: import Retoma inside functions.
"""

from ..measuring import WORKLOADS
from . import compared, streams

__all__ = ["WORKLOADS", "compared", "streams"]
