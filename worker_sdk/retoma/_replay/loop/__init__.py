"""Holds the event loop that workflow code runs on, and the patches that make asyncio repeat."""
