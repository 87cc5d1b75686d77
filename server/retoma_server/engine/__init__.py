"""The engine: what runs the core against a store, a clock and the workers that are there."""
