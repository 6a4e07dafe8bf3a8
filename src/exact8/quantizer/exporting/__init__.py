"""PyTorch in, float ONNX out. PyTorch and transformers are imported only once an export needs them."""

from .feeds import as_feeds
from .folders import export_folder
from .modules import export_module, is_module

__all__ = ["as_feeds", "export_folder", "export_module", "is_module"]
