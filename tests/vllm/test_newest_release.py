"""vLLM's newest official release cannot run without a GPU. These tests read its source instead."""

import ast
import functools
import itertools
import json
import sys
import zipfile
from pathlib import Path

import pytest

from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.engines import resolve_spec
from crossfeed.core.layout import Layout
from crossfeed.core.protocol.roles import Role
from crossfeed.workers.vllm import arguments

OURS = [ast.parse(path.read_text()) for path in Path(arguments.__file__).parent.glob("*.py")]
NIXL = "distributed.kv_transfer.kv_connector.v1.nixl"
SECTIONS = {
    "kv_transfer_config": ("config.kv_transfer", "KVTransferConfig"),
    "kv_events_config": ("config.kv_events", "KVEventsConfig", "PublisherConfig", "_KVEventsToggle"),
    "compilation_config": ("config.compilation", "CompilationConfig"),
    "eplb_config": ("config.parallel", "EPLBConfig"),
}
# What we use of vLLM's objects, beyond what we import.
MEMBERS = {
    (
        "v1.engine.core",
        "EngineCore",
    ): "scheduler vllm_config model_executor structured_output_manager batch_queue "
    "step_fn post_step request_block_hasher preprocess_add_request add_request abort_requests execute_dummy_batch",
    (
        "v1.core.sched.scheduler",
        "Scheduler",
    ): "requests connector hash_block_size kv_cache_manager has_requests "
    "kv_event_publisher finished_recving_kv_req_ids get_request_counts kv_cache_config",
    ("v1.core.sched.output", "SchedulerOutput"): "scheduled_new_reqs num_scheduled_tokens preempted_req_ids",
    ("v1.core.block_pool", "BlockPool"): "num_gpu_blocks get_num_free_blocks",
    ("v1.request", "Request"): "status block_hashes all_token_ids cache_salt num_prompt_tokens "
    "num_computed_tokens num_preemptions structured_output_request",
    (
        "v1.engine",
        "EngineCoreOutput",
    ): "new_token_ids new_prompt_logprobs_tensors kv_transfer_params",
    ("v1.engine", "EngineCoreOutputs"): "outputs packed_logprobs",
    ("v1.outputs", "LogprobsLists"): "slice_request logprob_token_ids logprobs",
    ("v1.kv_cache_interface", "KVCacheConfig"): "num_blocks kv_cache_tensors",
    (
        "v1.executor.abstract",
        "Executor",
    ): "_init_executor collective_rpc kv_output_aggregator take_draft_token_ids",
    ("model_executor.models.registry", "_ModelRegistry"): "models register_model",
    ("model_executor.models.registry", "_LazyRegisteredModel"): "load_model_cls",
    ("v1.metrics.stats", "SchedulerStats"): "kv_connector_stats spec_decoding_stats",
    ("v1.spec_decode.metrics", "SpecDecodingStats"): "num_draft_tokens num_accepted_tokens",
    ("v1.structured_output", "StructuredOutputManager"): "grammar_init",
    (
        "config.parallel",
        "ParallelConfig",
    ): "data_parallel_rank_local data_parallel_index world_size_across_dp",
    ("config.cache", "CacheConfig"): "kv_cache_memory_bytes num_gpu_blocks_override block_size cache_dtype",
    (f"{NIXL}.base_scheduler", "NixlBaseConnectorScheduler"): "_reqs_need_send",
}


@functools.cache
def wheel():
    (path,) = Path(sys.prefix, "newest").glob("vllm-*.whl")  # put there by scripts/test-vllm
    return zipfile.ZipFile(path)


@functools.cache
def source(module):
    stem = "/".join(filter(None, ["vllm", *module.split(".")]))
    found = {f"{stem}.py", f"{stem}/__init__.py"} & set(wheel().namelist())
    return ast.parse(wheel().read(found.pop())) if found else None


def names_in(tree):
    """Every name that is defined, assigned or imported in it."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                names.add(name)
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.alias(name):
                names.add(name)
    return names


def classes(module, *names):
    return [node for node in source(module).body if isinstance(node, ast.ClassDef) and node.name in names]


def fields(module, *names):
    """Each with its annotation."""
    body = [node for found in classes(module, *names) for node in found.body]
    body += [inner for node in body if isinstance(node, ast.If) for inner in node.body]
    return {node.target.id: node.annotation for node in body if isinstance(node, ast.AnnAssign)}


def constants(tree):
    return {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}


def choices(module, alias):
    (assignment,) = [
        node
        for node in source(module).body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets) == alias
    ]
    return constants(assignment)


@pytest.fixture(scope="module")
def gpu_arguments(tmp_path_factory):
    """Those of every kind of group, with every key set."""
    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps({"vocab_size": 100}))
    built = []
    for backend, role in itertools.product(("auto", "torch", "deepep", "mori"), Role):
        group = {"ranks": 16, "tensor_parallel": 2, "all_to_all": backend, "two_batch_overlap": True}
        deployment = Deployment(
            model=str(folder),
            engine="vllm",
            prefill=group,
            decode=group,
            experts={"redundant": 32, "rebalance_every": 500},
            limits={"max_context": 4096, "max_running": 64, "max_step_tokens": 2048},
            cache={"page_size": 64, "prefix_caching": False},
        )
        settings = resolve_spec(deployment).worker_settings(role, "cuda")
        sharing = arguments.sharing_arguments(Layout(8, 2), 3, "127.0.0.1")
        built.append({**settings.arguments, **settings.expert_arguments, **sharing})
    return built, settings.environment


def test_vllm_has_the_arguments_for_gpu_layouts(gpu_arguments):
    built, _ = gpu_arguments
    for given in built:
        assert given.keys() <= fields("engine.arg_utils", "EngineArgs").keys()
        for name, place in SECTIONS.items():
            assert given[name].keys() <= fields(*place).keys()

    backends = {given["all2all_backend"] for given in built if "all2all_backend" in given}
    assert len(backends) == 5
    assert (
        built[0]["compilation_config"]["pass_config"].keys()
        <= fields("config.compilation", "PassConfig").keys()
    )
    assert backends <= choices("config.parallel", "All2AllBackend")
    assert built[0]["scheduling_policy"] in choices("config.scheduler", "SchedulerPolicy")


def test_vllm_has_the_connectors_settings_and_the_environment(gpu_arguments):
    built, environment = gpu_arguments
    connector = built[0]["kv_transfer_config"]
    assert connector["kv_connector"] in constants(source("distributed.kv_transfer.kv_connector.factory"))
    assert connector["kv_role"] in choices("config.kv_transfer", "KVConsumer")
    assert connector["kv_role"] in choices("config.kv_transfer", "KVProducer")
    assert connector["kv_load_failure_policy"] in constants(
        fields(*SECTIONS["kv_transfer_config"])["kv_load_failure_policy"]
    )
    assert connector["kv_connector_extra_config"].keys() <= constants(source(f"{NIXL}.base_scheduler"))
    assert "bytes_transferred" in constants(source(f"{NIXL}.stats"))
    assert "NixlWrapper" in names_in(source(f"{NIXL}.base_worker"))
    assert environment.keys() <= constants(source("envs"))


def test_the_connector_exchanges_metadata_only_through_the_methods_that_we_wrap():
    used = {node.attr for node in ast.walk(source(f"{NIXL}.base_worker")) if isinstance(node, ast.Attribute)}
    assert {"get_reg_descs", "get_agent_metadata", "add_remote_agent"} <= used
    assert not {"get_partial_agent_metadata", "fetch_remote_metadata", "send_local_metadata"} & used


def test_all_that_we_import_is_there():
    imports = [
        (node.module.removeprefix("vllm").lstrip("."), alias.name)
        for tree in OURS
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vllm"
        for alias in node.names
    ]
    assert len(imports) > 20
    for module, name in imports:
        reexported = (module, name) in {("distributed", "get_world_group"), ("distributed", "get_dp_group")}
        home = "distributed.parallel_state" if reexported else module
        assert source(f"{module}.{name}") or name in names_in(source(home)), (module, name)


@pytest.mark.parametrize("place", MEMBERS, ids=lambda place: place[1])
def test_vllm_has_the_members_that_we_use(place):
    (found,) = classes(*place)
    assert set(MEMBERS[place].split()) <= names_in(found)


@pytest.mark.parametrize(
    "place", [("sampling_params", "SamplingParams"), ("v1.engine", "EngineCoreRequest")], ids=str
)
def test_requests_are_built_from_its_fields(place):
    (call,) = [
        node
        for tree in OURS
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(f".{place[1]}")
    ]
    assert {keyword.arg for keyword in call.keywords} <= fields(*place).keys()
