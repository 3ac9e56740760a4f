"""The `.proto` files and their generated stubs. `scripts/generate-stubs` rewrites the stubs."""
