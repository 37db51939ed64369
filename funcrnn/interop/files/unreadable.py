"""Says what a file is, and what to do with it, when it is none of the formats that can be read."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from funcrnn.interop.errors import Refusal

_FROM_TF = "save the Keras model as .keras or .h5, or convert this with tf2onnx"
_CONVERTED = "pass the model that it was converted from"
_BY_HAND = "read its arrays with {}, and use `from_arrays`"

_BY_FIRST_BYTES = {
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|.{257}ustar": "an archive; unpack it and pass the model",
    rb"....TFL3": f"a TensorFlow Lite model; {_CONVERTED}",
    rb"....(ORTM|ET\d\d)": f"an ONNX Runtime or ExecuTorch model; {_CONVERTED}",
    rb"(\xef\xbb\xbf)?\s*(```|//|/\*)": "text that starts with a code fence or a comment; leave only the JSON in it",
    rb"GGUF": f"a GGUF model; {_CONVERTED}",
    rb"\x93NUMPY": "one unnamed array; read it with `np.load` and use `from_arrays`",
    rb"MATLAB": "a MATLAB file; export the network with `exportONNXNetwork`",
    rb"\x80": "a plain pickle, or a truncated PyTorch file; save the state dict with `torch.save`",
    rb"[\x81-\x8f][\xa1-\xbf]": "a Flax msgpack file; restore it with Flax, and use `from_module`",
    # Protocol buffers have no signature. ONNX's second field is a name; in these it is a message.
    rb"\x08\x01\x12[\x80-\xff]{0,4}.\n": f"a TensorFlow SavedModel's .pb; {_FROM_TF}",
    rb"\x08[\x02-\x0f]\x12[\x80-\xff]{0,4}.\n": f"a Core ML model; {_CONVERTED}",
    rb"\n[\x80-\xff]{0,4}.\n.[ -~]+\x12|node \{": f"a TensorFlow graph (.pb); {_FROM_TF}",
}
_BY_FILE_NAME = {
    r"_stable_baselines3_version|policy\.pth": "a Stable-Baselines3 model; unzip it and pass its policy.pth",
    r"parameter_list": "a Stable-Baselines 2 model; unzip it, and " + _BY_HAND.format("`np.load('parameters')`"),
    r"saved_model\.pb(txt)?|keras_metadata\.pb": f"a TensorFlow SavedModel; {_FROM_TF}",
    r".*\.pb(txt)?": f"a TensorFlow graph (.pb); {_FROM_TF}",
    r".*\.(index|meta|data-\d+-of-\d+)": "a TensorFlow checkpoint; " + _BY_HAND.format("`tf.train.load_checkpoint`"),
    r"archive_format|serialized_exported_program\.json": (
        "a `torch.export` archive; save `torch.export.load(path).state_dict` with `torch.save`"
    ),
    r"extern_modules|.*\.distcp": "a PyTorch package or sharded checkpoint; load it, and `torch.save` its state dict",
    r"model\.weights\.(json|npz)": "a Keras model with sharded or npz weights; save it again with default settings",
    r"_CHECKPOINT_METADATA|manifest\.ocdbt": "an Orbax checkpoint; restore it with Orbax, and use `from_module`",
    r".*\.(t7|caffemodel|pdparams)": "a Torch7, Caffe or Paddle model; convert it to ONNX",
}
_BY_JSON_KEY = {
    "weight_map": "the index of a sharded checkpoint; pass the shard that holds the recurrent layer",
    r".*weight_ih_l0": "a PyTorch state dict as JSON; make arrays of its lists, and pass that dict",
}


def refuse_by_content(head: bytes) -> None:
    _refuse_known(_BY_FIRST_BYTES, [head], re.match)


def refuse_by_names(paths: Iterable[str]) -> None:
    """`paths` are the files in a zip or a folder, or one file whose content told nothing."""
    _refuse_known(_BY_FILE_NAME, [path.rpartition("/")[2] for path in paths], re.fullmatch)


def refuse_by_keys(document: Any) -> None:
    _refuse_known(_BY_JSON_KEY, list(document) if isinstance(document, dict) else [], re.fullmatch)


def _refuse_known(known: dict[Any, str], clues: list[Any], matches: Any) -> None:
    for pattern, what in known.items():
        if any(matches(pattern, clue, re.DOTALL) for clue in clues):
            raise Refusal(f"it is {what}")
