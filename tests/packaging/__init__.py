"""Tests of installing and deploying Retoma, and of what earlier releases promised."""
