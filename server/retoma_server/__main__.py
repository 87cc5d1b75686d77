"""Runs the command line, for `python -m retoma_server`."""

from retoma_server.cli import main

main()
