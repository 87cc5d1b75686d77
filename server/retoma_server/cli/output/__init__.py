"""Formats what the commands print: text for a terminal, JSON documents and logs."""
