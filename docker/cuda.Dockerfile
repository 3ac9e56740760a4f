# docker build -f docker/cuda.Dockerfile -t REPOSITORY:TAG .
# vLLM's image holds torch, Triton, nvcc, DeepEP and DeepGEMM, and vLLM for `engine: vllm`.
ARG BASE=vllm/vllm-openai:v0.34.0
FROM $BASE
RUN python3 -c 'from importlib.util import find_spec; assert find_spec("deep_ep"), "the base image has no DeepEP"'
# vLLM bundles DeepGEMM inside its own package, whose import would patch torch.
RUN python3 -c 'from importlib.util import find_spec; from pathlib import Path; \
vllm = Path(find_spec("vllm").origin).parent; \
find_spec("deep_gemm") or (vllm.parent / "deep_gemm").symlink_to((vllm / "third_party/deep_gemm").resolve(strict=True))'
RUN --mount=type=bind,target=/source /source/docker/install
USER 10001:10001
WORKDIR /home/crossfeed
ENTRYPOINT ["crossfeed"]
CMD ["--help"]
