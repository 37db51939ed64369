"""Each whole layer against another implementation. Mamba and Mamba-2 are in tests/interop/transformers."""

import importlib.metadata
import runpy

import numpy as np
import torch
import transformers
from torch.nn import functional
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet
from transformers.models.recurrent_gemma.modeling_recurrent_gemma import RecurrentGemmaRecurrentBlock
from transformers.models.xlstm.modeling_xlstm import xLSTMLayer

import funcrnn as fr
from tests.support import assert_close, normal, random_params

XS = np.array(normal(0, 2, 9, 8))


def random_weights(module):
    torch.manual_seed(0)
    for weight in module.requires_grad_(False).parameters():
        weight.normal_(0, 0.5)
    return {name: weight.numpy() for name, weight in module.state_dict().items()}


def test_gated_delta_net_is_qwen3_nexts():
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    config = transformers.Qwen3NextConfig(hidden_size=8, linear_key_head_dim=5, linear_value_head_dim=3, **heads)
    theirs = Qwen3NextGatedDeltaNet(config, 0)
    w = random_weights(theirs)
    by_head = np.concatenate([w[f"in_proj_{name}.weight"].T.reshape(8, 2, -1) for name in ("qkvz", "ba")], -1)
    params = {
        "w": np.concatenate([part.reshape(8, -1) for part in np.split(by_head, [5, 10, 13, 16, 17], -1)], -1),
        "conv": w["conv1d.weight"][:, 0].T,
        "a_log": w["A_log"],
        "b_dt": w["dt_bias"],
        "gain": w["norm.weight"],
        "w_out": w["out_proj.weight"].T,
    }
    layer = fr.gated_delta_net(8, heads=2, key_size=5, value_size=3)
    assert_close(fr.unroll(layer, params, XS)[0], theirs(torch.tensor(XS)).numpy())


def test_mlstm_is_xlstms():
    config = transformers.xLSTMConfig(hidden_size=8, num_heads=2, weight_mode="fused", chunk_size=4, gate_soft_cap=3.0)
    theirs = xLSTMLayer(config)
    w = random_weights(theirs)
    params = {
        "w": w["qkv_opreact.weight"].T,
        "w_gates": w["ifgate_preact.weight"].T,
        "b_gates": w["ifgate_preact.bias"],
        "gain": w["multihead_norm.weight"],
        "w_out": w["out_proj.weight"].T,
    }
    assert_close(fr.unroll(fr.mlstm(8, heads=2, gate_cap=3), params, XS)[0], theirs(torch.tensor(XS))[0].numpy())


def test_rg_lru_is_recurrent_gemmas():
    config = transformers.RecurrentGemmaConfig(hidden_size=8, lru_width=6, num_attention_heads=2)
    theirs = RecurrentGemmaRecurrentBlock(config, 0)
    w = random_weights(theirs)
    params = {
        "w": np.concatenate([w["linear_x.weight"], w["linear_y.weight"]]).T,
        "b": np.concatenate([w["linear_x.bias"], w["linear_y.bias"]]),
        "conv": w["conv_1d.weight"][:, 0].T,
        "b_conv": w["conv_1d.bias"],
        "w_r": w["rg_lru.recurrent_gate_weight"],
        "b_r": w["rg_lru.recurrent_gate_bias"].ravel(),
        "w_i": w["rg_lru.input_gate_weight"],
        "b_i": w["rg_lru.input_gate_bias"].ravel(),
        "decay": w["rg_lru.recurrent_param"],
        "w_out": w["linear_out.weight"].T,
        "b_out": w["linear_out.bias"],
    }
    positions = torch.arange(1, 10).repeat(2, 1)  # at position 0 they depart from the paper
    expected = theirs(torch.tensor(XS), positions, None, use_cache=False)[0].numpy()
    assert_close(fr.unroll(fr.rg_lru(8, inner_size=6, blocks=2), params, XS)[0], expected)


def test_gla_has_the_recurrence_of_flash_linear_attention():
    # Importing the package needs Triton; this file of it does not.
    naive = runpy.run_path(str(importlib.metadata.distribution("fla-core").locate_file("fla/ops/gla/naive.py")))
    layer = fr.gla(8, heads=2, rank=3)
    params = random_params(layer, XS)
    w = {name: torch.tensor(np.array(weight)) for name, weight in params.items()}
    q, k, v, z, r = (torch.tensor(XS) @ w["w"]).split([4, 4, 8, 8, 3], -1)
    g = functional.logsigmoid(r @ w["w_g"] + w["b_g"]) / 16
    read, S = naive["naive_recurrent_gla"](*(a.view(2, 9, 2, -1) for a in (q, k, v, g)), output_final_state=True)
    ys = (functional.rms_norm(read, [4], w["gain"], 1e-5).flatten(2) * functional.silu(z)) @ w["w_out"]
    assert_close(fr.unroll(layer, params, XS), (ys.numpy(), S.numpy()))


def test_rms_norm_is_pytorchs():
    w = np.array(normal(1, 8))
    expected = functional.rms_norm(torch.tensor(XS), [8], torch.tensor(w), 0.1).numpy()
    assert_close(fr.unroll(fr.rms_norm(epsilon=0.1), {"w": w}, XS)[0], expected)
