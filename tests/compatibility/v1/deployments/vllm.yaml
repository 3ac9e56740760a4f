version: 1
model: ibm-granite/granite-3.1-1b-a400m-instruct
engine: vllm
engine_args: {kv_cache_dtype: fp8, speculative_config: {method: ngram, num_speculative_tokens: 3}}
prefill: {groups: 0}
router: {remote_prefill: never}
autoscaling: {policy: target, decode: {min: 0, max: 4, hold: {kv_use: 0.7}}}
