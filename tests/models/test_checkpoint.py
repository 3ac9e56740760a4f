"""A checkpoint is served whole and as it is, or refused with the cause."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from crossfeed.core.errors import SetupError
from crossfeed.core.layout import Layout
from crossfeed.models.checkpoint import Checkpoint, fetch_config, read_ahead, upload
from crossfeed.models.checkpoint.files import ShardReader
from crossfeed.models.checkpoint.read_ahead import fill_page_cache
from crossfeed.models.parallel import Unconnected
from crossfeed.models.weight_copy import copy_weight
from tests.support.marks import gpu
from tests.support.one_process import OneProcess

NORM = "model.layers.1.input_layernorm.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("granite"), tmp_path / "model")


def change_config(folder, **changes):
    keys = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in keys.items() if v is not ...}))


def change_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({k: v.clone() for k, v in tensors.items() if v is not None}, folder / "changed")
    (folder / "changed").rename(folder / "model.safetensors")


def split_in_two(folder):
    tensors = load_file(folder / "model.safetensors")
    shard_of = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]},
            "unsupported model.*'gpt2'.*granitemoe",
        ),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"attention_bias": True}, "attention_bias = True is not supported"),
        ({"rope_scaling": {"type": "longrope"}}, "'longrope' is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq.* is not supported"),
        ({"rope_scaling": {"type": "yarn", "original_max_position_embeddings": 8}}, "yarn needs factor"),
        ({"rope_scaling": 3}, "a value of the wrong type"),
        ({"partial_rotary_factor": 0.1}, "rotary width, 3, must be even"),
        ({"num_local_experts": ...}, "num_local_experts is missing"),
        ({"num_key_value_heads": 4}, "not a multiple of num_key_value_heads"),
        ({"intermediate_size": 64}, r"input_linear.weight has shape \[12, 96, 192\].*\[12, 128, 192\]"),
        ({"num_hidden_layers": 2}, "unexpected tensors model.layers.2"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(folder, changes, cause):
    change_config(folder, **changes)
    with pytest.raises(SetupError, match=cause):
        Checkpoint(folder).verify()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({NORM: None}, f"missing tensor {NORM}"),
        ({"model.stray.bias": torch.ones(1)}, "unexpected tensor model.stray.bias"),
        ({NORM: torch.ones(192, dtype=torch.int8)}, f"{NORM} is stored as I8"),
    ],
)
def test_wrong_tensors_are_refused_by_name(folder, changes, cause):
    change_tensors(folder, changes)
    with pytest.raises(SetupError, match=cause):
        Checkpoint(folder).verify()


@pytest.mark.parametrize("keep", [0, 100, -1])
def test_a_cut_off_shard_is_named(folder, keep):
    split_in_two(folder)
    shard = folder / "part-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(SetupError, match=r"part-1\.safetensors is cut off"):
        Checkpoint(folder).verify()


def test_a_missing_shard_is_named(folder):
    split_in_two(folder)
    Checkpoint(folder).verify()
    (folder / "part-0.safetensors").unlink()
    with pytest.raises(SetupError, match=r"part-0\.safetensors is missing"):
        Checkpoint(folder).verify()


@pytest.mark.parametrize("model", ["./no-such-folder", "not/a/hub/name"])
def test_an_unknown_model_is_named(model):
    with pytest.raises(SetupError, match=f"unknown model: {model}"):
        fetch_config(model, None)


def test_a_rank_reads_only_its_own_experts(folder, monkeypatch):
    read, original = {}, ShardReader.read

    def record(reader, name, *arguments):
        read[name] = original(reader, name, *arguments)
        return read[name]

    monkeypatch.setattr(ShardReader, "read", record)
    checkpoint, name = Checkpoint(folder), "model.layers.0.block_sparse_moe.input_linear.weight"

    model = checkpoint.load("float32", torch.device("cpu"), Unconnected(rank=2, ranks=4))

    assert torch.equal(read[name], load_file(folder / "model.safetensors")[name][6:9])
    assert model.weight_bytes == sum(tensor.nbytes for tensor in read.values())
    assert model.weight_bytes == checkpoint.outline("float32", Layout(4)).weight_bytes


def test_read_ahead_fetches_the_bytes_of_a_ranks_own_tensors_within_its_window(folder, monkeypatch):
    fetched, read, ahead, original = bytearray(), bytearray(), [], ShardReader.read

    def fetch(piece):
        fill_page_cache(piece)
        with piece.shard.open("rb") as file:
            fetched.extend(os.pread(file.fileno(), piece.length, piece.start))

    def record(*arguments):
        read.extend((tensor := original(*arguments)).numpy().tobytes())
        ahead.append(len(fetched) - len(read))
        return tensor

    for module in ("checkpoint", "read_ahead"):
        monkeypatch.setattr(f"crossfeed.models.checkpoint.{module}.PIECE_BYTES", 1000)
    monkeypatch.setattr(read_ahead, "_WINDOW_BYTES", 20_000)
    monkeypatch.setattr(read_ahead, "fill_page_cache", fetch)
    monkeypatch.setattr(read_ahead.ThreadPoolExecutor, "submit", lambda _, job, piece: job(piece))
    monkeypatch.setattr(ShardReader, "read", record)

    Checkpoint(folder).load("float32", torch.device("cpu"), Unconnected(rank=2, ranks=4))

    assert fetched == read
    assert ahead[0] >= 20_000 and max(ahead) < 21_000 < len(read)


@pytest.mark.parametrize("device", ["cpu", gpu("cuda")])
def test_an_upload_gives_the_stored_tensors_within_its_window(tmp_path, monkeypatch, device):
    monkeypatch.setattr(upload, "_PIECE_BYTES", 1000)
    monkeypatch.setattr(upload, "_WINDOW_BYTES", 3000)
    stored = {
        "odd": torch.arange(3, dtype=torch.int8),
        "scalar": torch.tensor(1.5),
        "empty": torch.ones(0, 3),
    }
    stored |= {"fp8": torch.randn(50, 70).to(torch.float8_e4m3fn), "stack": torch.randn(6, 10, 30).bfloat16()}
    stored |= {f"small.{number}": torch.randn(100) for number in range(20)}
    for number in range(2):
        save_file(dict(list(stored.items())[number::2]), tmp_path / f"{number}.safetensors")
    reads = [(name, None) for name in stored] + [("stack", range(2, 5)), ("odd", None)]

    with upload.Uploader(ShardReader(tmp_path), reads, torch.device(device)) as source:
        for name, rows in reads:
            tensor = source.read(name, (), None, rows)
            wanted = stored[name] if rows is None else stored[name][rows.start : rows.stop]
            assert (tensor.device.type, tensor.dtype) == (device, wanted.dtype)
            assert torch.equal(tensor.cpu().float(), wanted.float())
            assert sum(len(each.memory) for each in source._started.values()) < 3000 + stored["stack"].nbytes


def test_an_upload_refuses_a_shard_that_is_cut_off_meanwhile(folder):
    shards = ShardReader(folder)
    with upload.Uploader(shards, [(NORM, None)], torch.device("cpu")) as source:
        os.truncate(
            folder / "model.safetensors", next(read_ahead.file_ranges(shards, [(NORM, None)]))[1].start + 4
        )
        with pytest.raises(SetupError, match=r"cannot read shard .*: it ends at"):
            source.read(NORM, (), None, None)


def test_generation_config_decides_the_end_of_sequence_tokens(folder):
    (folder / "tokenizer_config.json").unlink()
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    assert Checkpoint(folder).eos_token_ids == [7, 9]
    (folder / "generation_config.json").unlink()
    assert Checkpoint(folder).eos_token_ids == [1]


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize(
    ("eos_token", "expected"), [("<turn>", [1, 9]), ({"content": "a"}, [1, 5]), ("<late>", [1])]
)
def test_an_end_of_turn_that_only_the_tokenizer_names_ends_a_sequence_too(folder, file, eos_token, expected):
    added = [{"id": 9, "content": "<turn>"}, {"id": 10**6, "content": "<late>"}]
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": added, "model": {"vocab": {"a": 5}}}))
    (folder / "tokenizer_config.json").write_text("{}")
    (folder / file).write_text(json.dumps({"eos_token": eos_token}))
    assert Checkpoint(folder).eos_token_ids == expected


@pytest.mark.parametrize("name", ["model", "model-00001-of-00001"])
@pytest.mark.parametrize("stray", ["consolidated", "adapter_model", "._model"])
def test_a_stray_safetensors_file_is_ignored(folder, name, stray):
    (folder / "model.safetensors").rename(folder / f"{name}.safetensors")
    save_file({"norm.weight": torch.ones(1)}, folder / f"{stray}.safetensors")
    Checkpoint(folder).verify()
    assert {tensor.shard.stem for tensor in ShardReader(folder).tensors.values()} == {name}


def test_rope_scaling_overrides_rope_parameters(folder):
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    change_config(folder, rope_parameters={"rope_type": "default", "rope_theta": 700}, rope_scaling=yarn)
    rope = Checkpoint(folder).config.rope_parameters
    assert (rope.rope_type, rope.factor, rope.rope_theta) == ("yarn", 4, 700)


def test_a_float32_gate_stays_float32_in_a_bfloat16_model(tiny):
    engine = OneProcess(tiny("sarvam_moe"), dtype="bfloat16")
    stored = load_file(tiny("sarvam_moe") / "model.safetensors").values()
    gate = engine.model.network._sublayers[-1]._gate._weight
    assert any(torch.equal(gate, tensor) for tensor in stored)
    assert len(engine.generate(([5, 6, 7], 3))[0]) == 5  # admitted, three tokens, finished


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (1000, 13), (3, 40, 50)], ids=str)
def test_a_view_arrives_converted_and_in_pieces(shape, monkeypatch):
    monkeypatch.setattr("crossfeed.models.weight_copy._PIECE_BYTES", 1000)
    stored = torch.randn(*shape, 2)[..., 1]
    target = torch.empty(shape, dtype=torch.bfloat16, device="cuda")
    assert torch.equal(copy_weight(target, stored).cpu(), stored.bfloat16())
