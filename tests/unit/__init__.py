"""Tests of one module, with no server or database."""
