"""Holds `Client` and its handles, which start runs and talk to them."""
