"""Implements the server's methods, whatever transport carries them.

Each takes a protobuf message, and returns one or raises a `RetomaError`.
"""
