"""Resolves a deployment into an engine spec and a memory budget, before any rank starts."""
