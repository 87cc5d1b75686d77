"""Presents histories and messages as people and JSON clients see them."""
