# The layouts that EAGLE-3 excludes, with an anchor, a merge and other letter case.
version: 1
Model: deepseek-ai/DeepSeek-V3
device: CUDA
cache: {prefix_caching: false}
decode: &group {groups: 2, ranks: 8, pipeline_parallel: 2, all_to_all: torch}
prefill:
  <<: *group
  groups: 1
  context_parallel: 4
speculation: {method: ngram}
