"""Whatever a family makes of its tensors, other weights load into the same memory, and a peer can pull them."""

import pickle
import weakref

import pytest
import torch

from crossfeed.core.errors import SetupError
from crossfeed.core.model_options import Fp8Options
from crossfeed.core.protocol.events import TokenOutput
from crossfeed.models.builder import Declarations
from crossfeed.models.checkpoint import Checkpoint
from crossfeed.models.parallel import SingleRank
from crossfeed.models.parallel.expert_layer import ExpertLayer
from crossfeed.models.parallel.parallel_state import UNSHARDED
from crossfeed.models.platform import CPU
from crossfeed.workers.native.weights.digest import buffer_digest
from crossfeed.workers.native.weights.flat_model import Communicators, load_flat
from crossfeed.workers.native.weights.peer_transfer import Lender, pull_model
from crossfeed.workers.native.weights.pickling import address_of
from tests.support.drafts import eager, speculating
from tests.support.marks import exhaustive
from tests.support.one_process import OneProcess
from tests.support.quantised import FORMATS, write_quantised
from tests.support.tiny import (
    CONFIGS,
    RELATIVES,
    random_prompt,
    read_checkpoint,
    with_other_weights,
    write_tensors,
)

ALONE = Communicators(SingleRank(), UNSHARDED)


def loader(folder, dtype="float32", **options):
    checkpoint = Checkpoint(folder, **options)
    return lambda declared: checkpoint.load(dtype, CPU.device, ALONE.all_to_all, declared)


@pytest.fixture
def check(tmp_path, monkeypatch):
    def check(folder, draft=None, **options):
        def output(model=None):
            with monkeypatch.context() as patch:
                if model:
                    patch.setattr(Checkpoint, "load", lambda *_: model)
                engine = OneProcess(folder, draft=draft, **options)
                (events,) = engine.generate((random_prompt(20), 4))
            tokens = [event for event in events if isinstance(event, TokenOutput)]
            return [(token.token_id, token.logprobs.chosen) for token in tokens]

        old_draft = draft and with_other_weights(draft, tmp_path / "old draft")
        old = loader(with_other_weights(folder, tmp_path / "old"), draft=old_draft, **options)
        new = loader(folder, draft=draft, **options)
        model, flat = load_flat(old, Declarations(), ALONE)
        addresses = list(map(address_of, flat.buffers))

        flat.overwrite(new, Declarations(), ALONE)

        assert list(map(address_of, flat.buffers)) == addresses
        _, fresh = load_flat(new, Declarations(), ALONE)
        for own, expected in zip(flat.buffers, fresh.buffers, strict=True):
            assert torch.equal(own.to_dense(), expected.to_dense())
        lender = Lender(flat, CPU)
        offer = pickle.loads(pickle.dumps(lender.offer()))
        assert output(model) == (expected := output())  # steps write nothing that a digest covers
        assert output(pull_model(offer, CPU, 120, lambda count: None).build(ALONE)) == expected

    return check


@pytest.mark.parametrize("dtype", ["float32", exhaustive("bfloat16")])
@pytest.mark.parametrize(
    "family",
    [name if name in ("granite", "deepseek_v4") else exhaustive(name) for name in CONFIGS | RELATIVES],
)
def test_a_family(check, tiny, family, dtype):
    check(tiny(family), dtype=dtype)


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("granite", "eagle3"),
        exhaustive("granite", "dflash"),
        exhaustive("deepseek_v3", "mtp"),
        exhaustive("deepseek_v4", "mtp"),
        exhaustive("deepseek_v4", "dspark"),
    ],
)
def test_a_draft_model(check, tiny, tmp_path, family, method):
    check(*speculating(tiny(family), method, tmp_path), speculation=eager(method))


@pytest.mark.exhaustive
@pytest.mark.parametrize("products", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_a_quantized_checkpoint(check, tiny, tmp_path, name, products):
    pair = write_quantised(FORMATS[name], tiny(FORMATS[name].family), tmp_path / name)
    check(pair.quantised, fp8=Fp8Options(products=products))


def test_a_digest_notices_a_flipped_bit_swapped_words_and_two_flipped_signs():
    buffer = torch.randint(256, (2**20 + 13,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    variants = [buffer.clone() for _ in range(5)]
    variants[1][-1] ^= 1
    variants[2][:16] = buffer[:16].roll(8)
    variants[3][[7, 15]] ^= 0x80
    variants[4][: 2**16] = buffer[: 2**16].roll(2**15)
    assert buffer_digest(variants[0]) == buffer_digest(buffer)
    assert len(set(map(buffer_digest, variants))) == len(variants)


def test_an_update_holds_one_new_layer_at_a_time(tiny, monkeypatch):
    _, flat = load_flat(load := loader(tiny("granite")), Declarations(), ALONE)
    alive, counts, build = weakref.WeakSet(), [], ExpertLayer.__init__

    def counting(layer, *arguments):
        alive.add(layer)
        counts.append(len(alive))
        build(layer, *arguments)

    monkeypatch.setattr(ExpertLayer, "__init__", counting)
    flat.overwrite(load, Declarations(), ALONE)
    assert len(counts) > 1 and set(counts) == {1}


def test_weights_in_another_form_are_refused(tiny, tmp_path):
    config, tensors = read_checkpoint(tiny("granite"))
    untied = tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].bfloat16()}
    _, flat = load_flat(loader(tiny("granite")), Declarations(), ALONE)
    with pytest.raises(SetupError, match="do not fit the old ones' tensors"):
        flat.overwrite(loader(write_tensors(tmp_path, config, untied)), Declarations(), ALONE)


def test_a_model_that_cannot_be_pickled_still_loads(tiny):
    def load(declared):
        model = loader(tiny("granite"))(declared)
        model.network.generator = (token for token in ())
        return model

    model, reason = load_flat(load, Declarations(), ALONE)
    assert model.weight_bytes and "cannot pickle 'generator'" in reason
