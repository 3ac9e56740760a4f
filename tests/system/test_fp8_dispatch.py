"""`fp8_dispatch: auto` is on only where it changes no output."""

import pytest
import yaml

from tests.support.marks import exhaustive, gpu
from tests.support.quantised import FORMATS, write_quantised
from tests.support.serving import serving
from tests.support.tiny import random_prompt, read_checkpoint, write_checkpoint, write_tensors


def write_fp8(form, folder, plain_layer):
    """The experts of `plain_layer`, if any, are not quantized, which the config does not say."""
    source = write_checkpoint("deepseek_v3", folder, moe_intermediate_size=128)
    (config, tensors), (_, plain) = map(read_checkpoint, write_quantised(FORMATS[form], source, folder))
    prefix = f"model.layers.{plain_layer}.mlp.experts."
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}
    tensors |= {name: tensor for name, tensor in plain.items() if name.startswith(prefix)}
    return write_tensors(folder / "served", config, tensors)


@pytest.mark.parametrize("device", ["cpu", gpu("cuda")])
@pytest.mark.parametrize(
    ("form", "plain_layer"), [("v3-fp8", None), ("v3-fp8", 1), exhaustive("v32-fp8-e8m0", None)]
)
def test_auto_changes_no_logprob_whether_the_weights_are_read_or_pulled(tmp_path, form, plain_layer, device):
    folder, file = write_fp8(form, tmp_path, plain_layer), tmp_path / "deployment.yaml"
    deployment = {"model": str(folder), "device": device, "dtype": "bfloat16", "fp8_products": True}
    deployment |= {"cache": {"max_tokens": 1024}, "failures": {"timeout": "60s"}, "prefill": {"groups": 0}}
    deployment |= {"placement": {"devices_per_rank": 0.25}}  # room for two groups

    def write(fp8_dispatch):
        file.write_text(yaml.safe_dump(deployment | {"decode": {"ranks": 2, "fp8_dispatch": fp8_dispatch}}))
        return file

    def observe():
        answer = server.client.generate(random_prompt(90), max_tokens=8, temperature=0, logprobs=0)
        [group] = server.client.status().groups
        return "FP8 dispatch" in group.all_to_all, [entry.chosen.logprob for entry in answer.logprobs]

    def change_to(fp8_dispatch):
        server.client.wait_until_settled(server.client.apply(write(fp8_dispatch)))
        return observe()

    with serving(folder, "-f", write("auto")) as server:
        is_on, logprobs = observe()
        assert is_on == (plain_layer is None)
        assert change_to(False) == (False, logprobs)
        assert change_to("auto") == (is_on, logprobs)
        assert server.log.count("pulled its weights") == 4
