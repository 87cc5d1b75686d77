"""Retoma against Restate, DBOS and Temporal, back to back on loopback: `python -m tests.bench`.

The harness starts a system (`systems`), then a client process (`driver`) that runs the
`workloads` through that system's adapter (`adapters`). The peers' clients run in a virtualenv of
their own, so the driver and what it imports must not need Retoma.
"""
