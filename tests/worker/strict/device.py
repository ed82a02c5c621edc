"""Teaches torch the device `strict:0`, which holds real values and refuses what CUDA refuses.

A device tensor is a plain torch.Tensor on torch's PrivateUse1 backend, and its storage points at host bytes.
So `data_ptr`, views of a flat buffer, `.data =` and nn.Parameter behave as on a GPU. Each kernel checks the
devices of its arguments, and then runs the CPU's kernel on host tensors that share their bytes.

`install` cannot be undone, and changes what `torch.accelerator` answers. So it needs a process of its own.
"""

from functools import cache, partial

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from diffusion_worker.platforms.emulated_memory import CountedMemory
from tests.worker.strict import syncs

NAME = "strict"
memory = CountedMemory()  # Every storage on the device is charged to it.
pinned = set()  # The ranges of host addresses that are page-locked.

_aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_point_at = partial(_aten.set_.source_Storage_storage_offset.redispatch, _CPU)
_libraries = []  # Their kernels last only as long as they do.

# Operators that read no values, so that the CPU's kernel works on a device tensor as it is.
_METADATA = {
    *("as_strided", "view", "_reshape_alias", "unfold"),
    *("view_as_real", "view_as_complex", "set_", "is_set_to"),
}
# Their second argument, the indices, may be on the host. CUDA then uploads it.
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
# Beside the pointwise operators, these take a host tensor of no dimensions as a number.
_TAKE_HOST_SCALARS = {
    *("masked_fill", "masked_fill_", "fill", "fill_", "index_fill_", "where", "isin", "floor_divide"),
    *_INDEXING,
}
# The host must read the device's values before these can return.
_READ_BACK = {"_local_scalar_dense": "item", "equal": "item"} | dict.fromkeys(
    ("nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"),
    "data-dependent shape",
)


def install(driver):
    """Register the device. `driver` becomes `torch.strict`."""
    _setup_privateuseone_for_python_backend(NAME, driver)
    aten, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend((aten, others))
    others.fallback(_run, "PrivateUse1")
    for name, operator in _operators_with_cpu_kernels():
        if name in _METADATA:
            aten.impl(operator, partial(operator.redispatch, _CPU), "PrivateUse1")
        else:
            aten.impl(operator, _resize if name == "resize_" else partial(_run, operator), "PrivateUse1")
    # bitsandbytes has kernels of its own for a GPU. Its generic ones would compile code for this device.
    _libraries.append(quantised := torch.library.Library("bitsandbytes", "IMPL"))
    for name in ("gemm_4bit", "int8_vectorwise_quant", "int8_scaled_mm", "int8_mixed_scaled_mm"):
        if operator := getattr(torch.ops.bitsandbytes, name, None):
            quantised.impl(name, partial(_run, operator.default), "PrivateUse1")
    # As between cpu and cuda, `parameter.data = tensor` may change the device.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        aten.impl("_has_compatible_shallow_copy_type", _are_plain, key)
    # Python cannot register an allocator, so a storage that allocates for itself crashes. deepcopy makes one.
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda storage: (
        _device_storage(clone(storage.host)) if storage.device.type == NAME else clone(storage)
    )


def on_host(tensor):
    """A host tensor that shares the bytes of a device tensor."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    alias = torch.empty(0, dtype=tensor.dtype)
    alias.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())
    return alias.conj() if tensor.is_conj() else alias


def _on_device(host, target=None):
    """A device tensor, `target` or a new one, that takes over the bytes of a host tensor."""
    storage = _device_storage(memory.count(host).untyped_storage())
    target = torch._C._acc.create_empty_tensor((0,), host.dtype) if target is None else target
    return _point_at(target, storage, host.storage_offset(), host.shape, host.stride())


def _device_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(
        host.data_ptr(), torch.device(NAME, 0), host.nbytes()
    )
    storage.host = host
    return storage


def _operators_with_cpu_kernels():
    """The others are composed of these, as they are on a GPU."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        own = has(full_name, "CPU") and not has(full_name, "CompositeImplicitAutograd")
        if namespace == "aten" and (own or name in ("copy_", "convolution")):
            yield name, getattr(getattr(_aten, name), overload or "default")


def _are_plain(*tensors):
    return all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in tensors)


def _resize(tensor, size, memory_format=None):
    if torch.Size(size).numel() <= tensor.numel():
        return _aten.resize_.default.redispatch(_CPU, tensor, size, memory_format=memory_format)
    return _on_device(torch.empty(size, dtype=tensor.dtype, memory_format=memory_format), tensor)


@cache
def _traits(operator):
    """Its name, whether it takes host scalars, and whether it writes to an argument."""
    name = operator._schema.name.partition("::")[2]
    return (
        name,
        torch.Tag.pointwise in operator.tags or name in _TAKE_HOST_SCALARS,
        operator._schema.is_mutable,
    )


def _run(operator, *args, **kwargs):
    """The kernel of every operator that reads or writes values."""
    name, takes_scalars, writes = _traits(operator)
    if name == "copy_":
        return _copy(*args, **kwargs)
    if name in _INDEXING:
        _check_indices(args[0], args[1])
    elif name in _READ_BACK and kwargs.get("output_size") is None:
        syncs.note(_READ_BACK[name])
    originals = {}

    def to_host(value, position=None):
        if isinstance(value, torch.Tensor):
            if not value.is_cpu:
                alias = on_host(value)
                originals[id(alias)] = value
                return alias
            is_number = takes_scalars and value.ndim == 0 and not (writes and position == 0)
            if is_number or (name in _INDEXING and position == 1):
                return value
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found strict:0 and cpu! ({operator})"
            )
        if isinstance(value, list | tuple):
            return [to_host(item, position) for item in value]
        if isinstance(value, torch.Generator):
            raise RuntimeError("Expected a 'strict' device type for generator but found 'cpu'")
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def to_device(value):
        if isinstance(value, list | tuple):
            return type(value)(map(to_device, value))
        if not isinstance(value, torch.Tensor):
            return value
        original = originals.get(id(value))
        if original is not None and original.shape == value.shape:
            return original
        return _on_device(value, original)  # A new tensor, or an `out` that the operator resized.

    host_args = [to_host(value, position) for position, value in enumerate(args)]
    host_kwargs = {key: to_host(value) for key, value in kwargs.items()}
    if name == "remainder":  # Its overload for two tensors takes no Python number, which C++ may pass it.
        operator = operator.overloadpacket
    return to_device(operator(*host_args, **host_kwargs))


def _check_indices(tensor, indices):
    if tensor.is_cpu:
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
        )
    for index in (index for index in indices if index is not None):
        if index.is_cpu:
            syncs.note("blocking h2d")
        elif index.dtype == torch.bool:
            syncs.note("data-dependent shape")


def _copy(target, source, non_blocking=False):
    """A copy between host and device lets the host go on only if it asks to, and the host side is pinned."""
    if target.is_cpu != source.is_cpu and target.numel():
        address = (target if target.is_cpu else source).data_ptr()
        if not (non_blocking and any(address in span for span in tuple(pinned))):
            syncs.note("d2h" if target.is_cpu else "blocking h2d")
    host_target, host_source = (tensor if tensor.is_cpu else on_host(tensor) for tensor in (target, source))
    host_target.copy_(host_source)
    return target
