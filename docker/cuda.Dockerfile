# docker build -f docker/cuda.Dockerfile -t REPOSITORY:TAG .
# vLLM's image holds torch, Triton, nvcc and DeepEP, and vLLM for `engine: vllm`.
ARG BASE=vllm/vllm-openai:v0.34.0
FROM $BASE
RUN python3 -c 'from importlib.util import find_spec; assert find_spec("deep_ep"), "the base image has no DeepEP"'
RUN --mount=type=bind,target=/source /source/docker/install
USER 10001:10001
WORKDIR /home/crossfeed
ENTRYPOINT ["crossfeed"]
CMD ["--help"]
