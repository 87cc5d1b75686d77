"""Holds the rules that say what happens to a run. Nothing here does I/O or reads a clock.

Theory of operation. A `Run` is a header, an inbox of inputs that its code has not read, and an
*item* for each thing that it waits for. Whatever happens to it is an `Operation`, such as a signal,
a cancel or a worker's report of a turn. `decide` first lets overdue items fire, then applies the
operation, and last gives any new work to a worker or leaves it in a *lane*.

Nothing is written or sent here. The rows to write collect in the run's `Changes`, and messages for
workers in the `Decision`. The engine commits the first and only then sends the second. A decision
touches one run: it reaches another through an outbox message in the same commit.

A run may be loaded only in part. A rule that needs a missing row raises `NotLoaded`, and the engine
loads the row and decides again on a fresh copy, as it does after a conflict. So an operation must
be safe to apply again, and must say what a repeat, a late arrival and an ended run get.
"""
