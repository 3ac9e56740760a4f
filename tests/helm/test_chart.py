"""What the chart renders, and what it refuses."""

import json
import re
import subprocess
import sys

import pytest
import yaml

from crossfeed.cluster.deployment import parse_deployment
from tests.helm.kubernetes import APIS, CHART, EXAMPLES, ROOT, Refused, deployment_of, of_kind, render, run
from tests.helm.pod import expand
from tests.support.published import PUBLISHED
from tests.support.tiny import write_config, write_tokenizer

# Each example's config, and its GPU.
TARGETS = {
    "cpu": ("granite-1b", None),
    "sarvam-30b": ("sarvam-30b", "h200"),
    "deepseek-v3-h200": ("deepseek-v3", "h200"),
    "deepseek-v4-h200": ("deepseek-v4-flash", "h200"),
    "deepseek-v4-amd": ("deepseek-v4-flash", "mi300x"),
    "minimax-m3": ("minimax-m3", "h200"),
    "vllm": ("granite-1b", None),
}


def worker_of(documents):
    (cluster,) = of_kind(documents, "RayCluster")
    return cluster["spec"]["workerGroupSpecs"][0]["template"]


def test_the_schema_is_current():
    current = run(sys.executable, "-P", ROOT / "helm/values_schema.py")
    assert (CHART / "values.schema.json").read_text() == current, "run scripts/generate-schema"


@pytest.mark.parametrize("example", EXAMPLES)
def test_each_example_passes_check(example, rendered, cli, tmp_path):
    config, gpu = TARGETS[example]
    folder, file = write_config(tmp_path / "model", PUBLISHED[config]), tmp_path / "deployment.yaml"
    write_tokenizer(folder, 512)
    file.write_text(yaml.safe_dump(deployment_of(rendered(example))))
    code, out, err = cli("check", folder, "-f", file, "--json", *([f"--gpu={gpu}"] if gpu else []))
    assert code == 0, err
    assert json.loads(out)["fits"] is (True if gpu else None)


@pytest.mark.parametrize("example", [example for example in EXAMPLES if TARGETS[example][1]])
def test_each_gpu_example_meets_its_targets_on_the_traffic_that_it_was_planned_for(example, cli, tmp_path):
    file, (config, gpu) = CHART / f"examples/{example}.yaml", TARGETS[example]
    flags = re.search(rf"^# From `crossfeed plan (--gpu {gpu} --rate .*)`", file.read_text(), re.MULTILINE)[1]
    folder = write_config(tmp_path / "model", PUBLISHED[config])
    code, out, err = cli("simulate", folder, "-f", file, "--json", *flags.split())
    assert code == 0, err
    targets, result = (
        yaml.safe_load(file.read_text())["deployment"]["autoscaling"]["targets"],
        json.loads(out),
    )
    assert set(targets) == {"ttft_p95", "itl_p95"}
    assert (result["policy"], result["failed"]) == ("slo", 0) and result["slo_attainment"] >= 0.95


def test_helm_takes_what_plan_writes_once_an_image_is_named(cli, tmp_path):
    folder, file = write_config(tmp_path / "model", PUBLISHED["granite-1b"]), tmp_path / "values.yaml"
    traffic = "--rate=2", "--prompt-tokens=500", "--output-tokens=20", "--duration=10s"
    code, _, err = cli(
        "plan", folder, "--gpu=h200", *traffic, "--ttft=1s", "--itl=50ms", "--max-gpus=2", "-o", file
    )
    assert code == 0, err
    text = run(
        "helm",
        "template",
        "chat",
        CHART,
        f"--api-versions={APIS}",
        "-f",
        file,
        "--set=image.repository=a,image.tag=b,deployment.model=org/model",
    )
    rendered = deployment_of(list(filter(None, yaml.safe_load_all(text))))
    assert rendered["autoscaling"] == yaml.safe_load(file.read_text())["deployment"]["autoscaling"]


@pytest.mark.parametrize("example", EXAMPLES)
def test_every_worker_mounts_sized_shared_memory(example, rendered):
    worker = worker_of(rendered(example))["spec"]
    (name,) = [
        each["name"] for each in worker["containers"][0]["volumeMounts"] if each["mountPath"] == "/dev/shm"
    ]
    size = yaml.safe_load((CHART / f"examples/{example}.yaml").read_text())["workers"]["sharedMemory"]
    assert {"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": size}} in worker["volumes"]


def test_a_workers_caches_of_weights_and_kernels_are_on_the_volume_that_is_kept(rendered):
    (container,) = worker_of(rendered("sarvam-30b"))["spec"]["containers"]
    (kept,) = [each["mountPath"] for each in container["volumeMounts"] if each["name"] == "weights"]
    inside = {each["name"] for each in container["env"] if each.get("value", "").startswith(f"{kept}/")}
    assert inside == {"HF_HOME", "HOME", "TORCHINDUCTOR_CACHE_DIR"}


def test_each_node_fetches_the_draft_model_too():
    speculation = {"method": "eagle3", "model": "someone/draft", "revision": "0123"}
    (fetchers,) = of_kind(render("deepseek-v3-h200", deployment={"speculation": speculation}), "DaemonSet")
    (download,) = fetchers["spec"]["template"]["spec"]["initContainers"]
    assert download["args"][1:] == [f"--set=speculation.{key}={value}" for key, value in speculation.items()]


def test_the_shared_variables_reach_the_controller_and_its_ray_node():
    variable = {"name": "RAY_USE_TLS", "value": "1"}
    pod = of_kind(render(env=[variable]), "Deployment")[0]["spec"]["template"]["spec"]
    containers = pod["initContainers"] + pod["containers"]
    assert [each["name"] for each in containers if variable in each["env"]] == ["ray", "controller"]


def test_a_variable_that_is_set_twice_is_listed_once_with_the_most_specific_value():
    def variables(**values):
        return [{"name": name, "value": value} for name, value in values.items()]

    own = {"env": variables(A="own")}
    shared = variables(A="shared", B="$(A)", HOME="/tmp/$(A)")
    documents = render("deepseek-v3-h200", env=shared, workers=own, head=own, controller=own, router=own)
    (cluster,) = of_kind(documents, "RayCluster")
    workloads = of_kind(documents, "Deployment") + of_kind(documents, "DaemonSet")
    templates = [each["spec"]["template"] for each in workloads]
    templates += [worker_of(documents), cluster["spec"]["headGroupSpec"]["template"]]
    pods = [template["spec"] for template in templates]
    lists = [each["env"] for pod in pods for each in pod["containers"] + pod.get("initContainers", [])]
    assert all(len({each["name"] for each in env}) == len(env) for env in lists)
    assert [env[-3:] for env in lists].count(variables(A="own", B="$(A)", HOME="/tmp/$(A)")) == 6


@pytest.mark.parametrize("limits", [{"memory": "2048Mi", "cpu": 1}, {"memory": 3e9, "cpu": "1.5"}, None])
def test_the_heads_limits_may_be_written_in_any_unit(limits):
    render(head={"resources": {"limits": limits}})


def test_the_dashboards_label_can_match_a_sidecar_that_selects_another_value():
    documents = render(monitoring={"dashboard": True, "labels": {"grafana_dashboard": "true"}})
    assert of_kind(documents, "ConfigMap")[-1]["metadata"]["labels"]["grafana_dashboard"] == "true"


@pytest.mark.parametrize("existing_claim", [True, False])
def test_names_that_yaml_would_read_as_booleans_stay_text(existing_claim):
    def with_name(name):
        documents = render(
            release="no",
            auth={"existingSecret": name},
            tls={"enabled": True, "existingSecret": name, "clientCaSecret": name},
            weights={"existingClaim" if existing_claim else "storageClass": name, "hubTokenSecret": name},
            faultTolerance={"redis": {"storageClass": name}},
            ingress={"enabled": True, "className": name, "tlsSecret": name, "host": "chat.example"},
        )
        assert {each["metadata"]["labels"]["app.kubernetes.io/instance"] for each in documents} == {"no"}
        return re.sub("[0-9a-f]{64}", "DIGEST", json.dumps(documents))

    assert with_name("off") == with_name("plain-name").replace("plain-name", "off")


def test_a_tag_that_is_a_number_names_the_same_image_and_stack_as_its_text():
    def with_tags(new, old):
        image = {"repository": "example.com/all", "routerRepository": "example.com/router", "tag": new}
        return render(image=image, blueGreen={"oldImage": {"tag": old}}, auth={"existingSecret": "keys"})

    assert with_tags(20270102, 20270101) == with_tags("20270102", "20270101")


def test_an_amd_worker_claims_its_gpus_and_rdma(rendered):
    worker = worker_of(rendered("deepseek-v4-amd"))
    assert worker["spec"]["containers"][0]["resources"]["limits"] == {
        "amd.com/gpu": 8,
        "rdma/roce": 1,
        "memory": "1Ti",
    }
    assert worker["spec"]["tolerations"] == [{"key": "amd.com/gpu", "operator": "Exists"}]
    assert worker["metadata"]["annotations"] == {"k8s.v1.cni.cncf.io/networks": "roce"}


def test_the_limit_on_locked_memory_is_set_on_the_process_that_becomes_the_node(rendered, tmp_path):
    (container,) = worker_of(rendered("deepseek-v3-h200"))["spec"]["containers"]
    for program in ("crossfeed-prlimit", "crossfeed"):
        (tmp_path / program).write_text('#!/bin/sh\necho "$$" "$@"')
        (tmp_path / program).chmod(0o755)
    command = [expand(word, {"POD_IP": "127.0.0.1"}) for word in container["command"] + container["args"]]
    lift, node = subprocess.check_output(command, env={"PATH": f"{tmp_path}:/bin"}, text=True).splitlines()
    pid, *arguments = node.split()
    assert lift.split()[1:] == ["--pid", pid, "--memlock=unlimited"]
    assert arguments == ["node", *command[-len(container["args"]) :]]


def test_the_deployment_arrives_unchanged_but_for_its_device():
    given = {
        "cache": {"max_tokens": 20_000_000},
        "revision": "1234567",
        "served_names": ["no"],
        "experts": None,
    }
    deployment = parse_deployment(
        yaml.safe_dump(deployment_of(render("sarvam-30b", deployment=given))), "values"
    )
    assert (deployment.cache.max_tokens, deployment.revision, deployment.served_names) == (
        20_000_000,
        "1234567",
        ("no",),
    )
    assert deployment.device == "cuda"


@pytest.mark.parametrize("change", [{"model": "other/model"}, {"autoscaling": {"policy": "fixed"}}])
def test_a_new_model_or_policy_changes_no_pod(change, rendered):
    changed = [each["kind"] for each in render("vllm", deployment=change) if each not in rendered("vllm")]
    assert [kind for kind in changed if kind != "Secret"] == ["ConfigMap"]  # only a live Secret can be kept


def test_only_the_routers_are_open_to_other_pods(rendered):
    every, routers = [policy["spec"] for policy in of_kind(rendered("cpu"), "NetworkPolicy")]
    assert every["ingress"] == [{"from": [{"podSelector": every["podSelector"]}]}]
    assert (
        every["podSelector"]["matchLabels"].items()
        <= worker_of(rendered("cpu"))["metadata"]["labels"].items()
    )
    assert routers["podSelector"]["matchLabels"]["app.kubernetes.io/component"] == "router"
    assert [port["port"] for port in routers["ingress"][0]["ports"]] == ["grpc", "http"]


def test_a_drain_takes_one_router_and_one_worker_at_a_time_and_no_head_that_is_needed():
    budgets = of_kind(render("minimax-m3", faultTolerance={"enabled": False}), "PodDisruptionBudget")
    assert {
        each["metadata"]["name"].rpartition("-")[2]: (
            each["spec"].get("minAvailable"),
            each["spec"].get("maxUnavailable"),
        )
        for each in budgets
    } == {"router": (None, 1), "worker": (2, None), "head": (1, None)}


def test_the_ingress_lifts_nginxs_limits_unless_told_otherwise():
    prefix = "nginx.ingress.kubernetes.io/"
    own = {"annotations": {f"{prefix}proxy-body-size": "8m"}}
    (ingress,) = of_kind(render("deepseek-v4-h200", ingress=own, tls={"enabled": True}), "Ingress")
    annotations = {
        key.removeprefix(prefix): value for key, value in ingress["metadata"]["annotations"].items()
    }
    assert int(annotations["proxy-read-timeout"]) >= 3600 and annotations["proxy-buffering"] == "off"
    assert (annotations["proxy-body-size"], annotations["backend-protocol"]) == ("8m", "HTTPS")


def test_extra_volumes_reach_every_container_that_downloads():
    volume, mount = {"name": "ca", "configMap": {"name": "ca"}}, {"name": "ca", "mountPath": "/etc/ca"}
    documents = render("deepseek-v3-h200", volumes=[volume], volumeMounts=[mount])
    workloads = of_kind(documents, "Deployment") + of_kind(documents, "DaemonSet")
    pods = [worker_of(documents)["spec"], *(each["spec"]["template"]["spec"] for each in workloads)]
    assert {
        container["name"]
        for pod in pods
        for container in pod["containers"] + pod.get("initContainers", [])
        if volume in pod["volumes"] and mount in container.get("volumeMounts", ())
    } == {"ray", "controller", "download"}


def test_gateway_routes_lead_to_the_services_ports():
    gateway = {
        "parentRefs": [{"name": "edge"}],
        "httpHostnames": ["a.example"],
        "grpcHostnames": ["b.example"],
    }
    documents = render(gateway=gateway, service={"httpPort": 80})
    assert [
        of_kind(documents, kind)[0]["spec"]["rules"][0]["backendRefs"] for kind in ("HTTPRoute", "GRPCRoute")
    ] == [[{"name": "chat-crossfeed", "port": port}] for port in (80, 50051)]


def test_promtool_passes_the_rules_and_the_dashboards_queries(rendered, tmp_path):
    documents, file = rendered("deepseek-v3-h200"), tmp_path / "rules.yaml"
    groups = of_kind(documents, "PrometheusRule")[0]["spec"]["groups"]
    (text,) = of_kind(documents, "ConfigMap")[-1]["data"].values()
    queries = [target["expr"] for panel in json.loads(text)["panels"] for target in panel["targets"]]
    panels = {
        "name": "panels",
        "rules": [{"record": f"q{n}", "expr": query} for n, query in enumerate(queries)],
    }
    file.write_text(yaml.safe_dump({"groups": [*groups, panels]}))
    assert f"{len(groups[0]['rules']) + len(queries)} rules found" in run("promtool", "check", "rules", file)
    file.write_text(file.read_text().replace("[5m]", "[5m", 1))
    with pytest.raises(Refused):
        run("promtool", "check", "rules", file)


@pytest.mark.parametrize(
    ("example", "values", "message"),
    [
        ("cpu", {"image": {"repository": ""}}, "No image is published"),
        ("cpu", {"deployment": {"model": None}}, "model"),
        ("cpu", {"deployment": {"model": "/models/mine"}}, "must be on the shared volume"),
        ("cpu", {"deployment": {"speculation": {"model": "/mine"}}}, "speculation.model is a folder"),
        ("cpu", {"deployment": {"decode": {"rank": 2}}}, "'rank' not allowed"),
        ("cpu", {"deployment": {"autoscaling": {"policy": "best"}}}, "autoscaling/policy"),
        ("cpu", {"workers": {"gpu": 1}}, "'gpu' not allowed"),
        ("cpu", {"router": {"env": [{"A": "b"}]}}, "router/env/0.*'name'"),
        ("cpu", {"head": {"resources": {"requests": {"memory": "8Gi"}}}}, "8Gi, above its limit of 4Gi"),
        ("cpu", {"head": {"resources": {"limits": {"cpu": "500m"}}}}, "cpu is 1, above its limit of 500m"),
        ("cpu", {"volumes": [{"name": "config", "emptyDir": {}}]}, "volumes has one named config"),
        ("cpu", {"deployment": {"device": "cuda"}}, "workers.gpus is 0"),
        ("cpu", {"deployment": {"decode": {"groups": 4}}}, "need up to 10 cores.*workers.max to 5"),
        ("cpu", {"deployment": {"prefill": {"ranks": 4, "context_parallel": 4}}}, "need up to 10 cores"),
        ("cpu", {"deployment": {"decode": {"ranks": 2, "context_parallel": 2}}}, "decode/context_parallel"),
        ("cpu", {"workers": {"cpus": 3, "max": 1}}, "workers.max to 2"),
        ("cpu", {"workers": {"hostNetwork": True}}, "networkPolicy.trusted"),
        ("deepseek-v3-h200", {"weights": {"accessMode": "ReadWriteOnce"}}, "ReadWriteOnce needs"),
        ("sarvam-30b", {"weights": {"storage": "node"}}, "every node would fetch"),
        ("cpu", {"faultTolerance": {"redis": {"address": "redis:6379"}}}, "redis-password"),
        ("cpu", {"tls": {"clientCaSecret": "ours"}}, "need tls.enabled"),
        ("cpu", {"blueGreen": {"oldImage": {"tag": "one"}}}, "the same as image"),
        ("sarvam-30b", {"workers": {"sharedMemory": "64Mi"}}, "sharedMemory is 64Mi.*1Gi or more"),
        ("cpu", {"deployment": {"autoscaling": {"policy": "slo"}}}, "need up to 32 cores"),
        ("minimax-m3", {"workers": {"gpus": 2, "max": 99}}, "need 4 GPUs in one pod, but a worker has 2"),
        ("deepseek-v3-h200", {"workers": {"max": 3}}, "need up to 32 GPUs.*workers.max to 4"),
        ("sarvam-30b", {"deployment": {"decode": {"ranks": 4, "all_to_all": "deepep"}}}, "deepep needs RDMA"),
    ],
)
def test_values_that_cannot_work_are_refused_with_the_cause(example, values, message):
    with pytest.raises(Refused, match=message):
        render(example, **values)


@pytest.mark.parametrize(
    ("groups", "scaling"),
    [
        (0, {}),
        (0, {"prefill": {"min": 0}}),
        (0, {"prefill": {"max": 3}}),
        (0, {"schedule": [{"start": "08:00", "end": "09:00", "prefill": 2}]}),
        (1, {"schedule": [{"start": "08:00", "end": "09:00", "decode": 12}]}),
        (1, {"decode": {"min": 10}}),
        (11, {}),
    ],
)
def test_the_workers_must_fit_the_most_groups_that_the_autoscaler_may_start(groups, scaling):
    scaling = {"policy": "slo", "targets": {"ttft_p95": "2s", "itl_p95": "50ms"}, **scaling}
    deployment = {"prefill": {"groups": groups}, "autoscaling": scaling}
    roomy = render(deployment=deployment, workers={"max": 99})
    parsed = parse_deployment(yaml.safe_dump(deployment_of(roomy)), "values")
    most = sum(
        parsed.autoscaling.bounds(role, getattr(parsed, role).groups)[-1] for role in ("prefill", "decode")
    )
    with pytest.raises(Refused, match=f"need up to {2 * most} cores"):
        render(deployment=deployment, workers={"max": 1})


def test_one_releases_routers_reach_other_releases_of_the_same_image():
    shared = {"auth": {"existingSecret": "keys"}, "blueGreen": {"oldImage": {"tag": "old"}}}
    front = render(**shared, router={"otherReleases": ["code", "crossfeed-ocr"]})
    others = [
        render(release=name, **shared, networkPolicy={"routersOf": ["chat"]})
        for name in ("code", "crossfeed-ocr")
    ]

    def pods(documents, component):
        templates = {
            each["metadata"]["name"]: each["spec"]["template"] for each in of_kind(documents, "Deployment")
        }
        return {name: pod for name, pod in templates.items() if name.endswith(component)}

    images = {
        name: pod["spec"]["containers"][0]["image"]
        for documents in (front, *others)
        for name, pod in pods(documents, "controller").items()
    }
    services = {
        each["metadata"]["name"] for documents in (front, *others) for each in of_kind(documents, "Service")
    }
    routers = pods(front, "router").values()
    assert len(routers) == 2
    for router in routers:
        (container,) = router["spec"]["containers"]
        followed = [flag.split("=")[1].split(".")[0] for flag in container["args"] if "--controller" in flag]
        assert followed[0].startswith("chat-") and len(set(followed) & services) == 3
        assert {images[name] for name in followed} == {container["image"]}
        for documents in others:
            peers = of_kind(documents, "NetworkPolicy")[0]["spec"]["ingress"][0]["from"]
            labels = router["metadata"]["labels"].items()
            assert any(peer["podSelector"]["matchLabels"].items() <= labels for peer in peers)

    with pytest.raises(Refused, match="same cluster token"):
        render(router={"otherReleases": ["code"]})
    with pytest.raises(Refused, match="this release itself"):
        render(**shared, router={"otherReleases": ["chat"]})
