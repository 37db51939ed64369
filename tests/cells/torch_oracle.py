"""Runs a PyTorch recurrent module, and states its weights and gradients in our layout."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")


def cell_tree(module, suffix="_l0", *, gradients=False):
    """One layer's weights, or their gradients. Our `b` stands for the sum of two biases, which have one gradient."""
    names = [name.removesuffix(suffix) for name, _ in module.named_parameters() if name.endswith(suffix)]
    tensors = {name: getattr(module, name + suffix) for name in names}
    t = {name: (tensor.grad if gradients else tensor.detach()).numpy() for name, tensor in tensors.items()}
    tree = {"w": t["weight_ih"].T, "u": t["weight_hh"].T} | ({"w_proj": t["weight_hr"].T} if "weight_hr" in t else {})
    if module.bias:
        summed = t["bias_hh"].copy()
        if isinstance(module, torch.nn.GRU):
            tree["b_hn"], summed[-module.hidden_size :] = t["bias_hh"][-module.hidden_size :], 0
        tree["b"] = t["bias_ih"] + (0 if gradients else summed)
    return tree


def leaf(array):
    return torch.tensor(np.asarray(array), requires_grad=True)


def pull_back(outputs, cotangents):
    torch.autograd.backward(list(outputs), [torch.tensor(np.asarray(cotangent)) for cotangent in cotangents])
