"""Tests of what users can do, through the SDK, on a real server and Postgres."""
