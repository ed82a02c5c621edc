"""The private names of torch that the worker uses.

Those that only compilation needs are imported inside its functions. So if torch moves one of them, a
worker that does not compile still starts.
"""

import ctypes
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from itertools import filterfalse
from typing import Any, NamedTuple, Self, cast
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn, overrides
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "is_traceable_wrapper_subclass", "tree_leaves", "tree_map_only"]

# A module's dict of parameters or of buffers. Writing to it skips the checks of `Module.__setattr__`.
TensorTable = dict[str, Any]
# The method that `Module.to`, `half` and `float` all call to convert a module's tensors.
CONVERT_METHOD = "_apply"
# The operator behind `Tensor.to`.
TO_COPY = torch.ops.aten._to_copy.default
# The operators behind `Tensor.reshape`: the view of a copy that it made, and a view with given strides.
UNSAFE_VIEW, RESHAPE_ALIAS = torch.ops.aten._unsafe_view.default, torch.ops.aten._reshape_alias.default
_NO_RANGE = nullcontext()
_OF_EVERY_MODULE = frozenset({*vars(nn.Module()), CONVERT_METHOD})


class DatalessParameter(torch.Tensor):
    """A parameter with a shape, dtype and device, but no memory. `WrapperParameter` is its one subclass."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _is_param = True

    @classmethod
    def of_shape(cls, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Self:
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def call_without_torch_function(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Go on from a `__torch_function__` as if the class had none."""
    return torch._C._disabled_torch_function_impl(func, types, args, kwargs)


def writes_in_place(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def returns_alias(operator: Any) -> bool:
    """Whether an operator returns one of its inputs or a view of one, and so allocates nothing."""
    return any(result.alias_info for result in operator._schema.returns)


def parameter_table(module: nn.Module) -> TensorTable:
    return module._parameters


def buffer_table(module: nn.Module) -> TensorTable:
    return module._buffers


def state_tables(module: nn.Module) -> Iterator[dict[Any, Any]]:
    """The dicts of a module's hooks, and those of its children and buffers if it has any."""
    yield from (module._forward_pre_hooks, module._forward_hooks)
    yield from filter(None, (module._modules, module._buffers))


def module_state(module: nn.Module) -> tuple[object, list[Any]]:
    """What a call of a module may depend on: its mode and names, and its attributes, children and hooks."""
    attributes, children = vars(module), module._modules
    names = [*filterfalse(_OF_EVERY_MODULE.__contains__, attributes)]
    tables = module._parameters, module._buffers, module._forward_pre_hooks, module._forward_hooks
    values = [*map(attributes.get, names), *children.values(), *filter(None, tables)]
    return (module.training, *names, *children), values


def writes_to(tensor: torch.Tensor) -> object:
    """A value that changes with each write to a tensor. Inference mode counts none, so there it is new."""
    return object() if tensor.is_inference() else tensor._version


class ThreadModes(NamedTuple):
    """The settings that torch keeps for each thread, and that change what its operators do."""

    device_type: str
    grad: bool
    inference: bool
    autocast: torch.dtype | None
    function_modes: list[Any]
    dispatch_modes: list[Any]

    @classmethod
    def current(cls, device_type: str) -> Self:
        return cls(
            device_type,
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None,
            overrides._get_current_function_mode_stack(),
            _python_dispatch._get_current_dispatch_mode_stack(),
        )

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Give these settings to a thread that has the default ones."""
        with torch.inference_mode(self.inference), torch.set_grad_enabled(self.grad), ExitStack() as undo:
            if self.autocast:
                undo.enter_context(torch.autocast(self.device_type, self.autocast))
            for owner, modes in ((overrides, self.function_modes), (_python_dispatch, self.dispatch_modes)):
                for mode in modes:
                    owner._push_mode(mode)
                    undo.callback(owner._pop_mode)
            yield


def profiler_range(name: str) -> AbstractContextManager[object]:
    """A named range in torch's profiler. `record_function` alone would cost time even when none is on."""
    return torch.profiler.record_function(name) if torch.autograd.profiler._is_profiler_enabled else _NO_RANGE


def set_own_threads(count: int) -> None:
    """Like `torch.set_num_threads`, but for the calling thread alone. Without OpenMP, it does nothing."""
    torch.get_num_threads()  # At a thread's first call, torch gives it the process's number.
    with suppress(AttributeError):
        ctypes.CDLL(None).omp_set_num_threads(count)


def all_gather(output: torch.Tensor, own: torch.Tensor, group: Any) -> None:
    """torch 2.13 renamed this collective, and warns about the old name."""
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    getattr(dist, name)(output, own, group)


def collectives_entered(group: Any) -> int:
    """How many collectives this process has begun in a group. Any thread may ask, even while one blocks."""
    count = 0
    for device in group._device_types:
        with suppress(RuntimeError):  # A plug-in's backend may not count them.
            count += group._get_backend(device)._get_sequence_number_for_group()
    return count


def configure_compiler() -> None:
    """Lift Dynamo's limits on graphs, have it try the oldest first, and keep all sizes independent.

    Past a limit, Dynamo would quietly stop compiling a class of block for all models. Each has its own bound.
    """
    from torch._dynamo import config
    from torch.fx.experimental import _config as shapes

    config.recompile_limit = config.accumulated_recompile_limit = sys.maxsize
    config.specialize_float = True  # Otherwise a block is traced again once a norm's epsilon proves constant.
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    shapes.use_duck_shape = False  # Otherwise two sizes that are equal in the warm-up must stay equal.
    # torch's default hash is right for them: it covers the parts and the format.
    warnings.filterwarnings(
        "ignore", "(QuantizedWeight|Float8Tensor) does not implement _stable_hash_for_caching"
    )


def inductor(module: torch.fx.GraphModule, inputs: list[Any], most_processes: int) -> Callable[..., Any]:
    """Compile a graph as torch.compile's default backend does."""
    from torch._inductor import async_compile, config
    from torch._inductor.compile_fx import compile_fx

    with config.patch(compile_threads=min(most_processes, async_compile.get_compile_threads())):
        return cast(Callable[..., Any], compile_fx(module, inputs))


def end_compile_processes() -> None:
    """Free the memory of Inductor's processes. It starts new ones when it needs them."""
    if async_compile := sys.modules.get("torch._inductor.async_compile"):
        async_compile.shutdown_compile_workers()


@contextmanager
def pausing_inductor(pause: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """Have Inductor enter `pause` between its phases, and stay in it while kernels are built.

    Other threads may run models during a pause, but not at other times: tracing patches `nn.Module`.
    """
    from torch._inductor import compile_fx
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.graph import GraphLowering

    def pausing(stays: bool, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            # Libraries take other paths while this flag of the whole process is set.
            with patch.object(torch.compiler, "_is_compiling_flag", False), pause():
                if stays:
                    return function(*args, **kwargs)
            return function(*args, **kwargs)

        return call

    phases = [(compile_fx, "compile_fx"), (GraphLowering, "run"), (GraphLowering, "codegen")]
    builds = [(AsyncCompile, name) for name in ("triton", "cpp_pybinding", "wait")]
    with ExitStack() as undo:
        for owner, name in (*phases, *builds):
            undo.enter_context(
                patch.object(owner, name, pausing(owner is AsyncCompile, getattr(owner, name)))
            )
        yield


def without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, which runs a graph that has been compiled for it if one matches, and else as it is."""
    from torch._dynamo import run

    return cast(Callable[..., Any], run(function))


def compiler_error() -> type[Exception]:
    """The base class of the errors that `torch.compile` raises."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


def compiled_graphs() -> int:
    from torch._dynamo.utils import counters

    return int(counters["stats"]["unique_graphs"])
