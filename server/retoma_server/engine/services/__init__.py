"""The background work of a server. Each module has one `Service`."""
