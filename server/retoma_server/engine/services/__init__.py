"""Holds a server's background work, with one `Service` to a module."""
