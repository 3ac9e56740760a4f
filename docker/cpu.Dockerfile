# docker build -f docker/cpu.Dockerfile -t REPOSITORY:TAG .
ARG BASE=python:3.12-slim-bookworm
FROM $BASE
# The default build of torch brings gigabytes of CUDA. Give the index of its CPU builds to avoid that.
ARG TORCH_INDEX
RUN python3 -m pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch==2.13.0
RUN --mount=type=bind,target=/source /source/docker/install
USER 10001:10001
WORKDIR /home/crossfeed
ENTRYPOINT ["crossfeed"]
CMD ["--help"]
