"""Runs the core against a store, a clock and the workers that are there.

`runtime` has the parts that everything uses: the commit loop, dispatch and membership. `services`
has the background work, which is built on those. `engine` puts the two together.
"""
