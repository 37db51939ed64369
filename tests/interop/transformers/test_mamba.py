"""Folders from `save_pretrained`, of small models in which no weight is zero or one."""

import json
import shutil
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import funcrnn as fr
from tests.support import assert_close

TOKENS = np.random.default_rng(0).integers(1, 23, (2, 7))
SMALL = {"vocab_size": 23, "hidden_size": 12, "num_hidden_layers": 2, "state_size": 5, "eos_token_id": None}
SECOND = {"num_heads": 6, "head_dim": 4, "chunk_size": 4}
UNUSUAL = {"use_bias": True, "use_conv_bias": False, "conv_kernel": 3, "layer_norm_epsilon": 0.01}


def perturbed(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight += (0.1 if "embeddings" in name else 0.5) * torch.randn_like(weight)
    return model


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "settings", "dtype", "shard"),
    [
        ("mamba", {}, torch.float32, "1GB"),
        ("mamba", {**UNUSUAL, "tie_word_embeddings": False, "expand": 3, "time_step_rank": 2}, torch.float16, "2KB"),
        ("mamba", {"intermediate_size": 17}, torch.float32, "1GB"),
        ("mamba2", {**SECOND, "n_groups": 1, "tie_word_embeddings": True}, torch.bfloat16, "2KB"),
        ("mamba2", {**SECOND, **UNUSUAL, "n_groups": 2, "time_step_limit": (0.01, 0.2)}, torch.float32, "1GB"),
    ],
)
def test_logits_and_greedy_text_are_theirs(kind, settings, dtype, shard, tmp_path):
    theirs = perturbed(kind, **settings).to(dtype)
    theirs.save_pretrained(tmp_path, max_shard_size=shard)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard == "2KB")
    theirs.float()
    model, params = fr.interop.load_model(tmp_path)
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == theirs.num_parameters()
    assert_close(fr.unroll(model, params, TOKENS)[0], theirs(torch.tensor(TOKENS)).logits.numpy())
    # Their cached step ignores `time_step_limit`.
    options = {"use_cache": "time_step_limit" not in settings, "attention_mask": torch.ones(TOKENS.shape)}
    text = theirs.generate(torch.tensor(TOKENS), max_new_tokens=12, do_sample=False, **options)[:, 7:]
    assert len(text.unique()) > 3
    assert fr.generate(model, params, TOKENS, 12, temperature=0)[0].tolist() == text.tolist()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    perturbed("mamba").save_pretrained(folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def configure(folder, encoding="utf-8", **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}), encoding)


def as_an_old_pickle(folder):
    """With both copies of the tied table, the older name for it, and a config that does not mention tying."""
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights["backbone.embedding.weight"] = weights.pop("backbone.embeddings.weight")
    torch.save({name: torch.tensor(array) for name, array in weights.items()}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    configure(folder, "utf-8-sig", tie_word_embeddings=None)


def as_a_download_cache(folder):
    (blobs := folder.parent / "blobs").mkdir()
    for number, file in enumerate(list(folder.iterdir())):
        file.symlink_to(file.rename(blobs / str(number)))


def as_a_cache_with_a_shared_store(folder):
    """Large files are in one store for all models, behind a link in the model's own."""
    model, store = folder.parent / "hub" / "models--some--mamba", folder.parent / "hub" / "blobs" / "3f"
    for made in (model / "blobs", model / "snapshots", store):
        made.mkdir(parents=True)
    snapshot = folder.rename(model / "snapshots" / "revision")
    for number, file in enumerate(list(snapshot.iterdir())):
        file.symlink_to(blob := file.rename(model / "blobs" / str(number)))
        if file.suffix == ".safetensors":
            blob.symlink_to(blob.rename(store / "3f00"))
    folder.symlink_to(snapshot)


@pytest.mark.parametrize("change", [as_an_old_pickle, as_a_download_cache, as_a_cache_with_a_shared_store])
def test_a_folder_as_people_have_it_gives_the_same_model(change, saved, folder, monkeypatch):
    change(folder)
    for package in ("torch", "transformers"):
        monkeypatch.setitem(sys.modules, package, None)  # as if it were not installed
    (model, params), (expected_model, expected) = fr.interop.load_model(folder), fr.interop.load_model(saved)
    assert model == expected_model
    assert_close(params, expected, 0)


def write(name, data):
    return lambda folder: (folder / name).write_bytes(data((folder / name).read_bytes()))


def with_index(shard):
    def change(folder):
        (folder / "model.safetensors").rename(folder.parent / "outside")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": shard}}))

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "falcon_mamba"}, "only 'mamba' and 'mamba2'"),
        ({"model_type": None, "d_model": 12}, "mamba_ssm"),
        ({"hidden_act": "gelu"}, "only 'silu'"),
        ({"state_size": "5"}, "`state_size` must be an integer"),
        ({"state_size": 6}, "x_proj.weight must have shape"),
        ({"num_hidden_layers": 1}, "does not call for, such as 'backbone.layers.1"),
        ({"num_hidden_layers": 3}, "'backbone.layers.2.norm.weight', which is missing"),
        ({"num_hidden_layers": 10**9}, "more than the limit"),
        ({"tie_word_embeddings": False}, "'lm_head.weight', which is missing"),
        (write("model.safetensors", lambda data: data[:-9]), "'model.safetensors'.* truncated"),
        (write("model.safetensors", lambda _: b"version https://git-lfs"), "git lfs pull"),
        (write("config.json", lambda data: data[:-9]), "JSON is truncated"),
        (with_index("model-00002-of-00002.safetensors"), "00002.safetensors', which is missing"),
        (with_index("../outside"), "outside its folder"),
    ],
)
def test_what_cannot_be_read_is_named(change, message, folder):
    change(folder) if callable(change) else configure(folder, **change)
    with pytest.raises(ValueError, match=message):
        fr.interop.load_model(folder)


def test_a_tied_model_is_saved_whole_and_trains_its_table_from_both_ends(saved, tmp_path):
    model, params = fr.interop.load_model(saved)
    fr.save_model(tmp_path / "ours", model, params)
    again, same = fr.load_model(tmp_path / "ours")
    assert again == model
    assert_close(same, params, 0)
    gradient = jax.jit(jax.grad(lambda params: fr.unroll(model, params, TOKENS)[0].sum()))(params)
    theirs = perturbed("mamba").requires_grad_()
    theirs(torch.tensor(TOKENS)).logits.sum().backward()
    assert_close(gradient["embeddings"]["w"], theirs.lm_head.weight.grad.numpy(), 1e-4)
