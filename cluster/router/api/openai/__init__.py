"""OpenAI's completions and chat completions, translated to and from the requests that gRPC takes."""
