"""Recurrent networks for JAX: write a cell once, as a pure function, and run it over time on a fused loop."""

from funcrnn.cell import Cell, Layer
from funcrnn.cells.elman import Elman as elman
from funcrnn.cells.gru import GRU as gru
from funcrnn.cells.lstm import LSTM as lstm
from funcrnn.cells.lstm import LSTMState
from funcrnn.compose.direction import Reverse as reverse
from funcrnn.compose.direction import bidirectional
from funcrnn.compose.stack import stack
from funcrnn.layers.activation import Activation as activation
from funcrnn.layers.activation import sigmoid, softmax, tanh
from funcrnn.layers.affine import Affine as affine
from funcrnn.layers.embedding import Embedding as embedding
from funcrnn.layers.normalize import LayerNorm as layer_norm
from funcrnn.optim.config import RMSPropConfig
from funcrnn.optim.rmsprop import rmsprop, rmsprop_init, rmsprop_step

__all__ = [
    "Cell",
    "LSTMState",
    "Layer",
    "RMSPropConfig",
    "activation",
    "affine",
    "bidirectional",
    "elman",
    "embedding",
    "gru",
    "layer_norm",
    "lstm",
    "reverse",
    "rmsprop",
    "rmsprop_init",
    "rmsprop_step",
    "sigmoid",
    "softmax",
    "stack",
    "tanh",
]
