# docker build -f docker/router.Dockerfile -t ROUTER_REPOSITORY:TAG .
# A small image for the routers and the client commands. Build it from the same source as the workers' image.
ARG BASE=python:3.12-slim-bookworm
FROM $BASE
RUN --mount=type=bind,target=/source /source/docker/install-packages /source nixl ray torch
RUN useradd --uid 10001 --user-group --create-home crossfeed
USER 10001:10001
WORKDIR /home/crossfeed
ENTRYPOINT ["crossfeed"]
CMD ["--help"]
