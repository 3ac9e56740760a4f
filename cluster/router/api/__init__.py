"""The public gRPC and HTTP servers."""
