"""Encodes values for transport and storage, as typed JSON that comes back as it was sent."""
