import tomllib
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
from ruamel.yaml import YAML

ROOT = Path(__file__).parents[2]
DIRECTORY = ROOT / "infra" / "kuberay"
load_yaml = YAML(typ="safe").load

KUSTOMIZATION = load_yaml(DIRECTORY / "kustomization.yaml")
RESOURCES = {
    item["kind"]: item for item in (load_yaml(DIRECTORY / name) for name in KUSTOMIZATION["resources"])
}
CLUSTER, VOLUME, POLICY = (
    RESOURCES[kind] for kind in ("RayCluster", "PersistentVolumeClaim", "NetworkPolicy")
)
HEAD, (WORKERS,) = CLUSTER["spec"]["headGroupSpec"], CLUSTER["spec"]["workerGroupSpecs"]
PODS = [{"apiVersion": "v1", "kind": "Pod", **group["template"]} for group in (HEAD, WORKERS)]


def test_kustomization_lists_every_file():
    assert {*KUSTOMIZATION["resources"], "kustomization.yaml"} == {file.name for file in DIRECTORY.iterdir()}


@pytest.mark.parametrize("resource", [VOLUME, POLICY, *PODS], ids=["volume", "policy", "head", "worker"])
def test_resources_match_kubernetes_schemas(resource):
    kubernetes_validate.validate(resource, "1.30", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(resource | {"spec": resource["spec"] | {"typo": 1}}, "1.30", strict=True)


def test_cluster_matches_raycluster_schema():
    jsonschema.validate(CLUSTER, load_yaml(Path(__file__).with_name("raycluster.schema.yaml")))


def test_ray_version_matches_lock_file():
    packages = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    assert [CLUSTER["spec"]["rayVersion"]] == [
        package["version"] for package in packages if package["name"] == "ray"
    ]


def test_workers_span_multiple_gpu_nodes():
    assert WORKERS["replicas"] > 1
    assert int(WORKERS["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]) > 0


@pytest.mark.parametrize("pod", PODS, ids=["head", "worker"])
def test_pods_use_image_project_volume_and_shared_memory(pod):
    (container,) = pod["spec"]["containers"]
    assert [container["image"]] == [image["name"] for image in KUSTOMIZATION["images"]]
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    assert mounted["/work"]["persistentVolumeClaim"]["claimName"] == VOLUME["metadata"]["name"]
    assert VOLUME["spec"]["accessModes"] == ["ReadWriteMany"]
    assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"


def test_cluster_requires_token_and_restricts_ingress():
    assert CLUSTER["spec"]["authOptions"] == {"mode": "token"}
    own_pods = {"matchLabels": {"ray.io/cluster": CLUSTER["metadata"]["name"]}}
    assert POLICY["spec"]["podSelector"] == own_pods
    assert POLICY["spec"]["ingress"] == [{"from": [{"podSelector": own_pods}]}]
