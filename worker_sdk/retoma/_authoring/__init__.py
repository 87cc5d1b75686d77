"""Holds what users write workflows and activities with, in one module for each concept."""
