"""The router: it owns each request, from its prompt to its last token."""
