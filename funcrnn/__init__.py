"""A functional library for recurrent networks in JAX, whose engine also speeds up any other loop."""

import importlib
from typing import TYPE_CHECKING, Any

from funcrnn import testing
from funcrnn.cell import Cell, Layer, Timeline
from funcrnn.cells.conv_lstm import ConvLSTM as conv_lstm
from funcrnn.cells.elman import Elman as elman
from funcrnn.cells.gru import GRU as gru
from funcrnn.cells.ind_rnn import IndRNN as ind_rnn
from funcrnn.cells.light_gru import LightGRU as light_gru
from funcrnn.cells.lru import LRU as lru
from funcrnn.cells.lstm import LSTM as lstm
from funcrnn.cells.lstm import LSTMState
from funcrnn.cells.mgu import MGU as mgu
from funcrnn.cells.min_gru import MinGRU as min_gru
from funcrnn.cells.min_lstm import MinLSTM as min_lstm
from funcrnn.cells.mixers.gated_delta_net import GatedDeltaNet as gated_delta_net
from funcrnn.cells.mixers.gla import GLA as gla
from funcrnn.cells.mixers.mamba import Mamba as mamba
from funcrnn.cells.mixers.mamba2 import Mamba2 as mamba2
from funcrnn.cells.mixers.mlstm import MLSTM as mlstm
from funcrnn.cells.mixers.rg_lru import RGLRU as rg_lru
from funcrnn.cells.slstm import SLSTM as slstm
from funcrnn.cells.slstm import SLSTMState
from funcrnn.cells.sru import SRU as sru
from funcrnn.compose.direction import Reverse as reverse
from funcrnn.compose.direction import bidirectional
from funcrnn.compose.freezing import freeze, trainable
from funcrnn.compose.graph import graph
from funcrnn.compose.learned_state import learned_state
from funcrnn.compose.lengths import output_lengths
from funcrnn.compose.paths import find_params, replace_params, summary
from funcrnn.compose.quantize import quantize
from funcrnn.compose.residual import residual
from funcrnn.compose.stack import stack
from funcrnn.compose.weight_noise import drop_connect, recurrent_dropout
from funcrnn.compose.zoneout import zoneout
from funcrnn.data.batch import Batch, Batches
from funcrnn.data.frames import frame_batches
from funcrnn.data.packing import pack_batches
from funcrnn.data.padding import bucket_batches, pad_sequences
from funcrnn.data.streams import stream_batches
from funcrnn.data.windows import window_batches
from funcrnn.layers.activation import Activation as activation
from funcrnn.layers.activation import sigmoid, softmax, tanh
from funcrnn.layers.affine import Affine as affine
from funcrnn.layers.affine import AffineRecurrent as affine_recurrent
from funcrnn.layers.affine import Gate as gate
from funcrnn.layers.conv import conv1d
from funcrnn.layers.dropout import Dropout as dropout
from funcrnn.layers.elementwise import Bias as bias
from funcrnn.layers.elementwise import Combiner as combiner
from funcrnn.layers.elementwise import ElemMul as elem_mul
from funcrnn.layers.elementwise import Window as window
from funcrnn.layers.embedding import Embedding as embedding
from funcrnn.layers.losses import MSE as mse
from funcrnn.layers.losses import SoftmaxCE as softmax_ce
from funcrnn.layers.normalize import LayerNorm as layer_norm
from funcrnn.layers.normalize import RMSNorm as rms_norm
from funcrnn.layers.pool import Last as last
from funcrnn.layers.pool import pool
from funcrnn.optim.config import RMSPropConfig
from funcrnn.optim.rmsprop import RMSPropState, rmsprop, rmsprop_init, rmsprop_step
from funcrnn.sequence.accelerate import accelerate
from funcrnn.sequence.beam_search import beam_search
from funcrnn.sequence.bptt import Gradients, bptt
from funcrnn.sequence.ctc import ctc_decode
from funcrnn.sequence.explain import Explanation, explain
from funcrnn.sequence.frames.compile_step import compile_step
from funcrnn.sequence.generate import generate
from funcrnn.sequence.masking.wrappers import with_states
from funcrnn.sequence.scan import explain_scan, scan
from funcrnn.sequence.unroll import unroll
from funcrnn.sequence.while_loop import while_loop
from funcrnn.storage.checkpoint import Checkpoint, load, save
from funcrnn.storage.model_file import load_model, save_model
from funcrnn.train.evaluate import evaluate
from funcrnn.train.fit import fit
from funcrnn.train.history import History
from funcrnn.train.pinball import pinball
from funcrnn.train.predict import predict
from funcrnn.train.step import train_step

if TYPE_CHECKING:
    from funcrnn import interop, plot

__all__ = [
    "Batch",
    "Batches",
    "Cell",
    "Checkpoint",
    "Explanation",
    "Gradients",
    "History",
    "LSTMState",
    "Layer",
    "RMSPropConfig",
    "RMSPropState",
    "SLSTMState",
    "Timeline",
    "accelerate",
    "activation",
    "affine",
    "affine_recurrent",
    "beam_search",
    "bias",
    "bidirectional",
    "bptt",
    "bucket_batches",
    "combiner",
    "compile_step",
    "conv1d",
    "conv_lstm",
    "ctc_decode",
    "drop_connect",
    "dropout",
    "elem_mul",
    "elman",
    "embedding",
    "evaluate",
    "explain",
    "explain_scan",
    "find_params",
    "fit",
    "frame_batches",
    "freeze",
    "gate",
    "gated_delta_net",
    "generate",
    "gla",
    "graph",
    "gru",
    "ind_rnn",
    "interop",
    "last",
    "layer_norm",
    "learned_state",
    "light_gru",
    "load",
    "load_model",
    "lru",
    "lstm",
    "mamba",
    "mamba2",
    "mgu",
    "min_gru",
    "min_lstm",
    "mlstm",
    "mse",
    "output_lengths",
    "pack_batches",
    "pad_sequences",
    "pinball",
    "plot",
    "pool",
    "predict",
    "quantize",
    "recurrent_dropout",
    "replace_params",
    "residual",
    "reverse",
    "rg_lru",
    "rms_norm",
    "rmsprop",
    "rmsprop_init",
    "rmsprop_step",
    "save",
    "save_model",
    "scan",
    "sigmoid",
    "slstm",
    "softmax",
    "softmax_ce",
    "sru",
    "stack",
    "stream_batches",
    "summary",
    "tanh",
    "testing",
    "train_step",
    "trainable",
    "unroll",
    "while_loop",
    "window",
    "window_batches",
    "with_states",
    "zoneout",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, to keep the import short.
    if name in ("interop", "plot"):
        return importlib.import_module(f"funcrnn.{name}")
    raise AttributeError(f"module 'funcrnn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
