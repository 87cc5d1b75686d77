"""Runs a workflow's code so that it can be run again with the same result.

Theory of operation. A run's code lives in an `Instance`, on an event loop of its own that has no
I/O and no real clock (`loop`). Nothing happens to that code except that it is fed an *input*: its
start, a signal, an update, a step's result, a fired timer or a cancel. After each input the loop
runs until all of the code waits. On the way the code issues *commands*, such as "run this
activity", which are numbered as *steps*.

A *turn* is a batch of inputs with the commands that followed (`turns`). Live, the commands are
written into the turn, which the worker reports to the server. On replay, the recorded inputs are
fed in the same order, and each command is compared with the recorded one (`script`). Both take the
same path through the code, so whatever holds live holds on replay. If they differ, a
`WorkflowFault` blocks the run, and nothing is reported.

`State` has the data that all parts share. The parts (`mailbox`, `commands`, `waits`, `updates`,
`forking`) work on it, and `Instance` puts them together.
"""
