"""Anthropic's Messages API, translated to and from the requests that gRPC takes."""
