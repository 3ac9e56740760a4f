"""The paged KV cache's bookkeeping: page pool, prefix cache, CPU offload and transfer plans."""
