"""The classes and functions that are public."""

import importlib
import inspect

PUBLIC_MODULES = [
    "gridlstm",
    "gridlstm.functional",
    "gridlstm.timm_models",
    "gridlstm.captioning",
    "gridlstm.captioning.detector_fit",
    "gridlstm.captioning.metrics",
    "gridlstm.models",
]
EXPORTS = {
    f"{module.__name__}.{name}": value
    for module in map(importlib.import_module, PUBLIC_MODULES)
    for name in module.__all__
    if inspect.isclass(value := getattr(module, name)) or inspect.isroutine(value)
}
