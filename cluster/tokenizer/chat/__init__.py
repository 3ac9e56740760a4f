"""Conversations: how each family writes a prompt, and how its reasoning and tool calls are read and bound."""
