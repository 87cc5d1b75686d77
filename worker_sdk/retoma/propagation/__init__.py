"""Carries the time left into outgoing gRPC and HTTP calls, and takes it up on the other side."""

from retoma.propagation._asgi import DeadlineMiddleware
from retoma.propagation._grpc import grpc_interceptors, sync_grpc_interceptors
from retoma.propagation._httpx import httpx_hooks

__all__ = ["DeadlineMiddleware", "grpc_interceptors", "httpx_hooks", "sync_grpc_interceptors"]
