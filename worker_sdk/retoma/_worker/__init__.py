"""Holds `Worker`, which runs workflows and activities for a server."""
