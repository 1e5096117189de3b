"""Makes the ops and the modules leaves of a torch.fx graph, as torch's own are.

A tracer would otherwise step into them, and hand their argument checks proxies without shapes.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch.fx import Proxy

from gridlstm._torch_compat import has_forward_hooks


def is_traced(*arguments: object) -> bool:
    return any(isinstance(argument, Proxy) for argument in arguments)


def record(function: Callable[..., Any], call_locals: dict[str, Any]) -> Any:
    """Adds a call of a function or of a module's method to the graph, given the call's `locals`."""
    parameters = inspect.signature(function).parameters.values()
    args = tuple(call_locals[p.name] for p in parameters if p.kind != p.KEYWORD_ONLY)
    kwargs = {p.name: call_locals[p.name] for p in parameters if p.kind == p.KEYWORD_ONLY}
    tracer: Any = next(a.tracer for a in (*args, *kwargs.values()) if isinstance(a, Proxy))
    if not inspect.ismethod(function):
        return tracer.create_proxy("call_function", function, args, kwargs)

    module: Any = function.__self__
    path = tracer.path_of_module(module) or "_leaf"
    # The tracer has recorded what the hooks do, so the graph must not run them again.
    if function.__name__ == "forward" and not has_forward_hooks(module):
        return tracer.create_proxy("call_module", path, args, kwargs)
    owner = tracer.create_proxy("get_attr", path, (), {})
    return tracer.create_proxy("call_method", function.__name__, (owner, *args), kwargs)
