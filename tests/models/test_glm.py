"""GLM's MTP layers, and GLM-5.2's shared top-k wherever a step or the layers are split."""

import pytest
import torch
from torch.nn.functional import rms_norm

from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout
from crossfeed.models.checkpoint import Checkpoint
from tests.support.cases import clear_case
from tests.support.drafts import DraftWatch, eager
from tests.support.one_process import OneProcess
from tests.support.oracle import Oracle
from tests.support.tiny import RELATIVES, draw, read_checkpoint, write_checkpoint, write_config, write_tensors


class MTPFromTransformers:
    """An MTP layer whose decoder layer and final norm are a one-layer model in transformers."""

    def __init__(self, family, target, folder):
        one_layer = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]}
        self._target, self._layer = (
            target.model,
            Oracle(write_checkpoint(family, folder, **one_layer)).model.model,
        )
        config, stored = read_checkpoint(folder)
        hidden, generator = config["hidden_size"], torch.Generator().manual_seed(0)
        shapes = {
            "enorm.weight": (hidden,),
            "hnorm.weight": (hidden,),
            "eh_proj.weight": (hidden, 2 * hidden),
        }
        self.tensors = {name: draw(name, shape, config, generator) for name, shape in shapes.items()}
        self.tensors["shared_head.norm.weight"] = stored["model.norm.weight"]
        self.tensors |= {name.split(".", 3)[3]: stored[name] for name in stored if ".layers." in name}

    @torch.no_grad()
    def first_states(self, tokens):
        return self._target.model(tokens[None], use_cache=False).last_hidden_state[0]

    @torch.no_grad()
    def logits(self, states, known, drafts):
        states, tokens = states[: len(known) - 1], torch.tensor(known[1:] + drafts)
        for _ in range(len(drafts) + 1):
            inputs = {"enorm": self._target.model.embed_tokens(tokens[: len(states)]), "hnorm": states}
            normed = [rms_norm(x, x.shape[1:], self.tensors[f"{n}.weight"], 1e-6) for n, x in inputs.items()]
            joined = torch.cat(normed, dim=1) @ self.tensors["eh_proj.weight"].T
            output = self._layer(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0]
            states = torch.cat([states, output[-1:]])
        return self._target.lm_head(states[-1])


@pytest.mark.parametrize("family", [name for name in RELATIVES if name.startswith("glm")])
def test_mtp_logits_match_transformers_layers(tiny, oracle, tmp_path, monkeypatch, family):
    reference = MTPFromTransformers(family, oracle(family), tmp_path / "layer")
    config, tensors = read_checkpoint(tiny(family))
    tensors |= {f"model.layers.{config['num_hidden_layers']}.{n}": t for n, t in reference.tensors.items()}
    folder = write_tensors(tmp_path / "mtp", config | {"num_nextn_predict_layers": 1}, tensors)
    case = clear_case(oracle(family), 30, 6)
    watch = DraftWatch([case], monkeypatch)
    OneProcess(folder, max_step_tokens=23, speculation=eager("mtp", 2)).check(case)
    assert {depth for _, _, depth, _ in watch.seen} == {0, 1}
    watch.check(reference)


def test_a_shared_top_k_under_tp_and_pp(ranks, tiny, oracle):
    ranks.check(tiny("glm_moe_dsa"), Layout(tp_size=2, pp_size=2), clear_case(oracle("glm_moe_dsa"), 40, 4))


@pytest.mark.parametrize(
    "sharing",
    [{"index_topk_pattern": "FSFSS"}, {"indexer_types": ["full", "shared", "full", "shared", "shared"]}],
)
def test_a_pp_rank_begins_at_a_layer_with_an_indexer(tmp_path, sharing):
    checkpoint = Checkpoint(write_config(tmp_path, RELATIVES["glm_moe_dsa"] | sharing))
    stages = checkpoint.outline_stages("float32", Layout(pp_size=2))
    assert [{state.name: state.layers for state in stage.states} for stage in stages] == [
        {"latent": (0, 1), "index_keys": (0,)},
        {"latent": (2, 3, 4), "index_keys": (2,)},
    ]
    with pytest.raises(SetupError, match="pipeline_parallel: 3 would split layers that share an indexer"):
        checkpoint.outline_stages("float32", Layout(pp_size=3))
