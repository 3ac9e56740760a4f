"""The request path that gRPC and HTTP share: validation and tokenization in, detokenized chunks out."""
