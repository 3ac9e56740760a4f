import resource

import psutil
import pytest

from crossfeed.cluster.planning.memory_budget import DeviceBudget
from crossfeed.core.errors import SetupError
from crossfeed.models.host_memory import free_in_cgroups, free_under_ulimit

V1 = {
    "memory.stat": "rss 1\nhierarchical_memory_limit 1000\ntotal_cache 500\ntotal_rss 250\ntotal_shmem 50\n"
}
V2 = {"memory.stat": "anon 250\nfile 500\nshmem 50\n", "memory.max": "1000\n"}


@pytest.mark.parametrize(
    ("membership", "folders", "expected"),
    [
        ("0::/", {"": V2}, [700]),
        ("0::/", {"": V2 | {"memory.max": "max\n"}}, []),
        ("0::/job/step", {"job": V2, "job/step": V2 | {"memory.max": "max\n"}, "other": V2}, [700]),
        ("5:cpu:/\n4:memory:/slurm/job\n0::/", {"memory/slurm/job": V1}, [700]),
        ("4:memory:/docker/abc", {"memory": V1}, [700]),  # a container's own cgroup is the mount's root
        ("5:cpu:/", {}, []),
    ],
)
def test_a_cgroups_limit_is_found_in_either_version(tmp_path, membership, folders, expected):
    files = {f"sys/fs/cgroup/{at}/{name}": text for at in folders for name, text in folders[at].items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(free_in_cgroups(tmp_path)) == expected


@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_a_ulimit_leaves_what_is_not_yet_mapped(kind):
    before, limit = resource.getrlimit(kind), psutil.Process().memory_info().vms + 2**36
    resource.setrlimit(kind, (limit, before[1]))
    try:
        assert 0 < free_under_ulimit() < limit
    finally:
        resource.setrlimit(kind, before)


def test_a_ulimit_bounds_each_ranks_pool_and_is_named_if_too_low():
    budget = DeviceBudget("host", 10**9, 0.9, weight_bytes=(1000, 1000))
    assert budget.pages_under_ulimit(10_000, page_bytes=100, page_size=16, context=None) == 50
    with pytest.raises(SetupError, match=r"ulimit -v or -d leaves a rank .* 800 tokens, less than 801"):
        budget.pages_under_ulimit(10_000, page_bytes=100, page_size=16, context=801)
