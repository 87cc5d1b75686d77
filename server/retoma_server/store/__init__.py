"""Keeps and finds the server's data, in Postgres or in memory, behind one set of protocols."""
