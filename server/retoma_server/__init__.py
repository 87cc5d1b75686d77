"""Retoma's server stores runs, gives their work to workers, and serves the API and the console."""
