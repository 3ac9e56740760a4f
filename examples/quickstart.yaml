# The quick start's cluster: one prefill rank, and two decode ranks that share the experts.
version: 1
model: ibm-granite/granite-3.1-1b-a400m-instruct
dtype: bfloat16
prefill: {groups: 1, ranks: 1}
decode: {groups: 1, ranks: 2}
router: {remote_prefill: always}
cache: {max_tokens: 8192}  # without a cap, the cache grows into the free memory
