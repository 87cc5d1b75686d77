"""Holds the commands, which `cli.app` lists and imports on demand."""
