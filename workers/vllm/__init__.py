"""vLLM as an engine. Its scheduler and workers run inside the ranks' own processes.

`settings`, `arguments` and `nixl_agent` work without vLLM installed. The other modules import it.
"""
