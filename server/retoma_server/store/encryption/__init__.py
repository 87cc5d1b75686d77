"""Encrypts what is stored, at the edge of the Postgres store, so nothing above it knows.

Theory of operation. Each value is compressed, and then encrypted with AES-256-GCM under a key that
is derived for its *owner*: its run, event or schedule. Its *place*, such as a table and a record's
number, is authenticated with it, so a value that is copied to another row does not decrypt.

An encrypted value begins with a zero byte, which no protobuf message does. So plain values and
those of several keys can lie side by side while `rotation` rewrites them.

Columns that rows are found by cannot be encrypted. Those that come from payloads or callers' keys
are hashed with a secret instead, and a search asks for both forms.
"""
