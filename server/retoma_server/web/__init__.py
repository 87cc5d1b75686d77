"""Serves the HTTP port: probes, metrics, the JSON API and the console."""
