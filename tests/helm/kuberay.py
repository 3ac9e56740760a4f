"""Stands in for the KubeRay 1.7 operator. Ray's autoscaler is the real one."""

import copy
from contextlib import suppress

_RECONNECT = {"name": "RAY_gcs_rpc_server_reconnect_timeout_s", "value": "600"}


def ray_pod(cluster, kind):
    """The pod that KubeRay 1.7 makes of a group's template, in what bears on the chart."""
    name, spec = cluster["metadata"]["name"], cluster["spec"]
    assert cluster["metadata"]["annotations"]["ray.io/overwrite-container-cmd"] == "true"
    group = spec["headGroupSpec"] if kind == "head" else spec["workerGroupSpecs"][0]
    pod, group_name = copy.deepcopy(group["template"]), group.get("groupName", "headgroup")
    pod["metadata"]["labels"] |= {
        "ray.io/cluster": name,
        "ray.io/node-type": kind,
        "ray.io/group": group_name,
    }
    pod["spec"]["restartPolicy"] = "Never"
    own_name = {"fieldRef": {"fieldPath": "metadata.name"}}
    token = {"secretKeyRef": {"name": spec["authOptions"]["secretName"], "key": "auth_token"}}
    authentication = [
        {"name": "RAY_AUTH_MODE", "value": "token"},
        {"name": "RAY_AUTH_TOKEN", "valueFrom": token},
    ]
    ray = pod["spec"]["containers"][0]
    ray["env"] += [
        *authentication,
        {"name": "RAY_CLOUD_INSTANCE_ID", "valueFrom": own_name},
        {"name": "RAY_NODE_TYPE_NAME", "value": group_name},
    ]
    redis = spec["gcsFaultToleranceOptions"]
    if kind == "worker":
        if all(each["name"] != _RECONNECT["name"] for each in ray["env"]):
            ray["env"].append(_RECONNECT)
        head = f"{name}-head-svc.{cluster['metadata']['namespace']}.svc:6379"
        check = {"name": "wait-gcs-ready", "command": ["ray", "health-check", f"--address={head}"]}
        pod["spec"]["initContainers"] = [
            check | {key: ray[key] for key in ("image", "env", "volumeMounts", "securityContext")}
        ]
        return pod

    ray["env"] += [
        {"name": "RAY_enable_autoscaler_v2", "value": "true"},
        {"name": "RAY_external_storage_namespace", "value": cluster["metadata"]["uid"]},
        {"name": "RAY_REDIS_ADDRESS", "value": redis["redisAddress"]},
        {"name": "REDIS_PASSWORD", **redis["redisPassword"]},
    ]
    options, namespace = spec["autoscalerOptions"], cluster["metadata"]["namespace"]
    # Unlike KubeRay, we tell it its address, or it would look up its route to a public one.
    start = f"ray kuberay-autoscaler --cluster-name {name} --cluster-namespace {namespace} --gcs-address $(POD_IP):6379"
    autoscaler = {
        "name": "autoscaler",
        "image": ray["image"],
        "command": ["/bin/bash", "-c", "--"],
        "args": options.get("args", [start]),
        "env": [
            {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            {"name": "KUBERAY_GEN_AUTOSCALER_START_CMD", "value": start},
            {"name": "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "value": "0"},
            {"name": "RAY_HEAD_POD_NAME", "valueFrom": own_name},
            {"name": "AUTOSCALER_UPDATE_INTERVAL_S", "value": "2"},
            *authentication,
            *options["env"],
        ],
        "securityContext": options["securityContext"],
        "volumeMounts": options["volumeMounts"],
    }
    pod["spec"]["serviceAccountName"] = name
    pod["spec"]["containers"].append(autoscaler)
    return pod


def make_head_account(release, name):
    release.kubectl("create", "serviceaccount", name)
    release.kubectl("create", "role", name, "--verb=get,list,watch,patch", "--resource=pods,rayclusters")
    account = f"--serviceaccount={release.namespace}:{name}"
    release.kubectl("create", "rolebinding", name, f"--role={name}", account)


def pod_templates(release):
    """Of every workload, each with its number of pods."""
    for workload in (*release.all("statefulsets"), *release.all("deployments"), *release.all("daemonsets")):
        template = workload["spec"]["template"]
        for claim in workload["spec"].get("volumeClaimTemplates", ()):
            name = claim["metadata"]["name"]
            template["spec"]["volumes"] = [{"name": name, "persistentVolumeClaim": {"claimName": name}}]
        yield template, workload["spec"].get("replicas", 1)
    for cluster in release.all("rayclusters"):
        yield ray_pod(cluster, "head"), 1
        yield ray_pod(cluster, "worker"), cluster["spec"]["workerGroupSpecs"][0]["replicas"]


def reconcile(release):
    """One pass. Like KubeRay, it counts a Terminating pod as running, and never forces a deletion."""
    for cluster in release.all("rayclusters"):
        name, group = cluster["metadata"]["name"], cluster["spec"]["workerGroupSpecs"][0]
        if name not in [each["metadata"]["name"] for each in release.get("serviceaccounts")["items"]]:
            make_head_account(release, name)
        unwanted = group.get("scaleStrategy", {}).get("workersToDelete", ())
        for kind, replicas in ("head", 1), ("worker", group["replicas"]):
            pods = release.get(f"pods?labelSelector=ray.io/cluster={name},ray.io/node-type={kind}")["items"]
            for pod in pods:
                if pod["metadata"]["name"] in unwanted or pod["status"]["phase"] in ("Failed", "Succeeded"):
                    with suppress(OSError):
                        release.call("DELETE", f"pods/{pod['metadata']['name']}")
                else:
                    replicas -= 1
            for _ in range(replicas):
                pod = ray_pod(cluster, kind)
                owner = {key: cluster[key] for key in ("apiVersion", "kind")}
                owner |= {"name": name, "uid": cluster["metadata"]["uid"], "controller": True}
                pod["metadata"] |= {"generateName": f"{name}-{kind}-", "ownerReferences": [owner]}
                release.call("POST", "pods", pod)
