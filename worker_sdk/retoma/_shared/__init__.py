"""Holds what all layers of the SDK, and the server, may use: errors, names, times and protocol."""
