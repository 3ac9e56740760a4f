# docker build -f docker/rocm.Dockerfile -t REPOSITORY:TAG .
# vLLM's image holds torch, Triton, hipcc, MoRI and NIXL's ROCm build, and vLLM for `engine: vllm`.
ARG BASE=vllm/vllm-openai-rocm:v0.34.0
FROM $BASE
RUN python3 -c 'from importlib.util import find_spec; assert find_spec("mori") and find_spec("nixl_rocm"), "the base image lacks MoRI or nixl_rocm"'
RUN --mount=type=bind,target=/source /source/docker/install
USER 10001:10001
WORKDIR /home/crossfeed
ENTRYPOINT ["crossfeed"]
CMD ["--help"]
