"""The operators, under ONNX's names. Importing this package registers them; `registry` says how to add one."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
