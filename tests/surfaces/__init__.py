"""Tests of the command line, the HTTP API, the console and the docs."""
