"""Recognises the files that are most often mistaken for a model that can run."""

from __future__ import annotations

import re

LFS_SIGNATURE = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, not the data: run `git lfs pull`, or download the file itself"
HEAD_BYTES = 256
"""What `advice_for` needs of a file."""

_EXPORT = "export the model to ONNX with torch.onnx.export, or with `optimum-cli export onnx --model NAME FOLDER`"
_FORMATS = {
    re.escape(LFS_SIGNATURE): f"this {LFS_ADVICE}",
    rb".{4}ORTM": "this is in ONNX Runtime's own .ort format: use the .onnx file that it was made from",
    rb'.{4}\0{4}\{\s*["}]': f"this is a .safetensors file, which holds weights and no graph: {_EXPORT}",
    rb"PK\x03\x04.*/data\.pkl": f"this is a PyTorch checkpoint, a zip archive: {_EXPORT}",
    rb"PK\x03\x04": "this is a zip archive, such as a PyTorch or Keras checkpoint: export the model to ONNX",
    rb"\x80[\x02-\x05]": f"this is a Python pickle, such as an older PyTorch checkpoint: {_EXPORT}",
    rb"GGUF": "this is a .gguf file, for llama.cpp: use an ONNX export of the model that it was made from",
    rb"\x89HDF\r\n": "this is an HDF5 file, such as a Keras .h5 model: load it in Keras, and export it to ONNX",
    rb"\x93NUMPY": "this is a NumPy array, not an ONNX model: pass the path of an .onnx, .tflite, .pb or .pbtxt file",
}


def advice_for(head: bytes) -> str | None:
    """What a file that starts with these bytes is, and what to do. None if it may be ONNX, TFLite or a GraphDef."""
    return next((advice for start, advice in _FORMATS.items() if re.match(start, head, re.DOTALL)), None)
