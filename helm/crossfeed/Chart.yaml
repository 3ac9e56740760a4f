apiVersion: v2
name: crossfeed
description: A serving cluster for mixture-of-experts models, with prefill/decode disaggregation
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
annotations:
  rayVersion: 2.61.0
