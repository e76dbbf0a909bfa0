"""Every private name of PyTorch that this package uses. A new release can break only these.

Where it can be, each is an alias and not a wrapper: most are on the path of every call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn, overrides
from torch._C._dynamo.guards import TensorGuards
from torch._subclasses import fake_tensor, functional_tensor
from torch.autograd import forward_ad

# Tensors

FakeTensor, FunctionalTensor = fake_tensor.FakeTensor, functional_tensor.FunctionalTensor
dispatch_keys = torch._C._dispatch_keys
version_of = attrgetter("_version")
copy_all = torch._foreach_copy_


def plain_keys(backend: str) -> set[int]:
    """Of a tensor that was made in inference mode, and of an ordinary one."""
    keys = torch._C.DispatchKey
    dense, autocast, autograd = (
        getattr(keys, kind + backend) for kind in ("", "Autocast", "Autograd")
    )
    inference = torch._C.DispatchKeySet(dense).add(autocast)
    return {inference.raw_repr(), inference.add(keys.ADInplaceOrView).add(autograd).raw_repr()}


def storage_identity(tensor: Tensor) -> int:
    """A fake tensor has no address to tell it by."""
    return int(tensor.untyped_storage()._cdata)


def layout_check(tensors: Iterable[Tensor]) -> Callable[..., bool]:
    """Tells, in C++, whether other tensors have the types, shapes and strides of these."""
    guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    return check


# Modes, transforms and autograd

is_script_tracing = torch._C._is_tracing
is_any_autocast_on = torch._C._is_any_autocast_enabled
dispatch_mode_count = torch._C._len_torch_dispatch_stack
has_function_mode = torch._C._is_torch_function_mode_enabled
current_function_mode = overrides._get_current_function_mode
pop_function_mode, push_function_mode = overrides._pop_mode, overrides._push_mode
below_autograd = torch._C._AutoDispatchBelowAutograd
unseen_by_subclasses = torch._C.DisableTorchFunctionSubclass
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
forward_mode_enabled = forward_ad._set_fwd_grad_enabled
GRADIENT_SWITCHES = torch._C._set_grad_enabled, torch.autograd.grad_mode._enter_inference_mode


def is_transforming() -> bool:
    """Within forward-mode differentiation, or any transform of `torch.func`."""
    return bool(forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())


def is_mapping_or_differentiating() -> bool:
    """True within any transform of `torch.func` but `functionalize`, which takes operators only."""
    if not torch._C._are_functorch_transforms_active():
        return False
    functorch = torch._C._functorch
    return bool(functorch.peek_interpreter_stack().key() != functorch.TransformType.Functionalize)


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


def will_execute(autograd_node: Any) -> bool:
    """In the backward pass that is running."""
    try:
        return bool(torch._C._will_engine_execute_node(autograd_node))
    except RuntimeError:  # how it answers for a leaf that `grad` does ask for
        return True


# Convolutions

select_backend = torch._C._select_conv_backend
# All but oneDNN's. That for transposed convolutions has no name in Python.
PLAIN_BACKENDS = [v for k, v in torch._C._ConvBackend.__members__.items() if k != "Mkldnn"]

# Modules

ConvolutionLayer = nn.modules.conv._ConvNd
CALL_METHODS = frozenset({"forward", "_conv_forward", "_call_impl"})
ordinary_call = attrgetter("_call_impl")  # of a module: its hooks and its `forward`


def call_methods(kind: type[nn.Module]) -> tuple[Any, Any, Any]:
    """Those that a call of a convolution layer goes through."""
    return kind.forward, getattr(kind, "_conv_forward", None), kind._call_impl


def set_default_compiled_call(descriptor: object) -> None:
    """Every module calls what this gives, unless it is None. `Module.compile` overrides it."""
    nn.Module._compiled_call_impl = descriptor


def is_compiled(module: nn.Module) -> bool:
    return bool(hasattr(module, "_orig_mod") or vars(module).get("_compiled_call_impl"))


def count_hooks(module: nn.Module) -> int:
    return len(module._forward_pre_hooks) + len(module._forward_hooks)


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or nn.modules.module._has_any_global_hook()
    )


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor | None]]:
    """Several times faster than `named_parameters` and `named_buffers`."""
    return chain(module._parameters.items(), module._buffers.items())


# Dynamo

_frames = torch._C._dynamo.eval_frame
frame_callback = _frames.get_eval_frame_callback  # None unless Dynamo is on

# What its graphs call.
native_functional = torch._C._nn
weight_norm = torch._weight_norm
log_api_usage = torch._C._log_api_usage_once
SET_DATA = "_set_data"
CHECKPOINT_CONTEXT = "_checkpoint_context_fn"  # in the `meta` of a checkpoint's body


def skip_frames(function: Callable[..., Any], also_below: bool) -> None:
    """Mark a function's frames as Dynamo marks those that it gives up on."""
    skip, default = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
    strategy = _frames._FrameExecStrategy(skip, skip if also_below else default)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    if also_below:
        vars(function)["_torchdynamo_disable"] = True  # nor does it inline it


def checkpoint_operator() -> Any:
    """Its first argument is the body. It exists once Dynamo is loaded."""
    return torch.ops.higher_order.tag_activation_checkpoint


def real_forward(module: fx.GraphModule) -> Any:
    """Dynamo's modules have a stand-in, which generates the code at the first call."""
    fx._lazy_graph_module._LazyGraphModule.force_recompile(module)
    return module.forward


def comes_from_a_buffer(placeholder: fx.Node) -> bool:
    return "._buffers[" in getattr(getattr(placeholder, "_dynamo_source", None), "name", "")


def retrace_with_values(floats: Iterable[tuple[fx.Node, torch.SymFloat]]) -> None:
    """Restart Dynamo with these floats, each after its placeholder, as constants.

    Arguments of the compiled call stay dynamic. It returns if there is nothing new to ask for.
    """
    # Loading Dynamo takes a second, which a program that compiles nothing should not pay.
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis
    from torch._dynamo.source import LocalSource
    from torch._dynamo.symbolic_convert import TensorifyState

    names = []
    for placeholder, value in floats:
        argument = placeholder.meta.get("grapharg")
        if argument and argument.pass_arg_as_tensor:
            origin = getattr(argument.source, "base", argument.source)
            names += [] if isinstance(origin, LocalSource) else [str(value.node._expr)]
    if new := [name for name in names if not TensorifyState.should_specialize(name)]:
        for name in new:
            TensorifyState.specialize(name)
        raise TensorifyScalarRestartAnalysis
