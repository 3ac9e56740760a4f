"""Reads the ranks' stdout and stderr from Ray's log files on their nodes, so a dead or frozen rank's too."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from crossfeed.cluster.controller.groups.group import GroupRecord
from crossfeed.cluster.logs import read_log_files
from crossfeed.cluster.planning.engine_spec import digest
from crossfeed.core.errors import ErrorCode, RequestError
from crossfeed.proto import admin_pb2 as pb

_PAGE_BYTES, _MIN_FILE_BYTES = 2**21, 2**13
_READ_SECONDS = 30.0  # a node first starts a worker for the task

_read_on_node = ray.remote(num_cpus=0, max_retries=0)(read_log_files)


async def read_logs(
    record: GroupRecord, ranks: Sequence[int], cursor: Mapping[str, int], has_ended: bool
) -> pb.GetLogsResponse:
    """Returns a page of lines after `cursor`. Its keys are only looked up: each path is one that a rank reported."""
    files: dict[str, list[tuple[int, str, str]]] = defaultdict(list)  # by node: the rank, cursor key and path
    for rank in ranks:
        own = record.ranks[rank]
        for path in (*own.earlier_log_files, *own.info.log_files):
            files[own.node].append((rank, digest([own.node, path]), path))
    limit = max(_PAGE_BYTES // max(2 * len(ranks), 1), _MIN_FILE_BYTES)
    response = pb.GetLogsResponse(cursor=cursor)

    async def read(node: str) -> list[tuple[list[str], int, bool]] | None:
        starts = [(path, max(cursor.get(key, 0), 0)) for _, key, path in files[node]]
        task = _read_on_node.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
        try:
            async with asyncio.timeout(_READ_SECONDS):
                pages: list[tuple[list[str], int, bool]] = await task.remote(starts, limit, has_ended)
                return pages
        except (RayError, TimeoutError):
            return None

    for node, pages in zip(files, await asyncio.gather(*map(read, files)), strict=True):
        if pages is None:
            response.unreadable_ranks.extend(sorted({rank for rank, _, _ in files[node]}))
        for (rank, key, _), (lines, offset, more) in zip(files[node], pages or (), strict=False):
            response.lines.extend(pb.LogLine(rank=rank, text=line) for line in lines)
            response.cursor[key], response.more = offset, response.more or more
    if ranks and len(response.unreadable_ranks) == len(ranks):
        message = f"the log files of {record.name} cannot be read: their node or the files are gone"
        raise RequestError(message, ErrorCode.FAILED_PRECONDITION)
    response.ended = has_ended and not response.more
    return response
