import pytest

from crossfeed.cluster.deployment.helm_values import load_values
from crossfeed.core.errors import SetupError


@pytest.fixture
def load(tmp_path):
    def load(text, *assignments):
        (tmp_path / "values.yaml").write_text(text)
        return load_values(tmp_path / "values.yaml", assignments, model="m")

    return load


@pytest.mark.parametrize("deployment", ["", "deployment:", "deployment: {revision: 2024-13-45}"])
def test_the_other_values_are_read_as_helm_reads_them(load, deployment):
    values = load(f"workers: {{gpus: 4}}\nimage: {{tag: 2025-01-02}}\n{deployment}")
    assert values.others == {"workers": {"gpus": 4}, "image": {"tag": "2025-01-02"}}
    assert values.gpus_per_node == 4


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cache: {dtype: fp8}", "line 2: cache: belongs under `deployment`"),
        ("workers: {min: '2'}", "workers.min: should be a whole number"),
        ("workers: {memory: lots}", "workers.memory: should be a size"),
        ("workers: 4", "workers: should be a mapping"),
        ("weights: 2Ti", "weights: should be a mapping"),
        ("workers:\n  gpus: 4\n  gpus: 8", "line 4: workers.gpus: repeated key"),
    ],
)
def test_a_mistake_in_the_values_is_named(load, text, cause):
    with pytest.raises(SetupError, match=cause):
        load(f"deployment: {{}}\n{text}")


def test_a_deployment_file_with_a_stray_key_is_not_taken_for_values(load):
    with pytest.raises(SetupError, match="workers: unknown key"):
        load("model: m\nworkers: 4")
