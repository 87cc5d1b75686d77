"""Serves the console, whose pages are made on the server and which a little JavaScript keeps fresh.

To add a page: write a module with `PAGES`, list it in `site.py`, and give it a template that
extends `base.html`. A page with a `tab` appears in the header for the roles that may use it.
"""
