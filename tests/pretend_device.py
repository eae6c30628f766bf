"""A pretend accelerator for CPU-only torch: `install()`, then use the device "pretend".

Its tensors are plain `torch.Tensor`s of torch's PrivateUse1 backend whose storage points at host
memory. Every kernel checks devices as CUDA's do, and then runs the CPU kernel on an alias.

Imitated: errors for mixed devices (but 0-dim CPU operands and CPU indices pass), for `.numpy()`,
and for a CPU `torch.Generator`; a random stream of its own; autograd, views, sparse COO gradients;
`Module.to` keeping ties. `syncs` counts, by kind and calling line, what makes the host wait on
CUDA: reading a value, copying either way, and ops whose output shape depends on data.
`like="mps"` also refuses float64, and keeps its generator out of `torch.cuda.default_generators`.

Not imitated: rounding, nondeterminism, missing kernels, LSTMs, memory, streams, a second GPU, autocast
(it changes no dtype), `torch.compile`, and code that tests for the name "cuda". It cannot be
uninstalled, holds for one process only, and uses private API of torch 2.13.
"""

import sys
from collections import Counter
from functools import partial

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "pretend"
syncs: Counter[tuple[str, str]] = Counter()
generator = torch.Generator()
aten = torch.ops.aten
_CPU, _SPARSE = DispatchKeySet(DispatchKey.CPU), DispatchKeySet(DispatchKey.SparseCPU)
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKE_CPU_SCALARS = {"fill_", "masked_fill_", "index_fill_", "where"} | _INDEXING
_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2"}
_WAITS |= {"unique_dim", "unique_consecutive", "repeat_interleave", "_coalesce"}
_METADATA = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_METADATA |= {"sparse_dim", "dense_dim", "_nnz", "is_coalesced", "_coalesced_", "is_set_to"}
_METADATA |= {"indices", "values", "_indices", "_values", "_sparse_coo_tensor_with_dims"}
_METADATA |= {"_sparse_coo_tensor_with_dims_and_tensors", "_dimI", "_dimV"}
_libraries, _refused = [], set()


class _Backend(backend_registration._DummyBackendModule):
    def manual_seed_all(self, seed):
        generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return generator.get_state()

    def set_rng_state(self, state, device=None):
        generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


def install(like="cuda"):
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.accelerator.empty_cache = lambda: None  # it has no allocator
    torch.autograd.set_multithreading_enabled(False)
    if like == "mps":
        _refused.add(torch.float64)
    else:
        torch.cuda.default_generators = (generator,)
    ops, rest = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([ops, rest])
    rest.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    ops.impl("_has_compatible_shallow_copy_type", lambda *_: True, "PrivateUse1")
    ops.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    for source, keys, target in ("CPU", _CPU, ""), ("SparseCPU", _SPARSE, "Sparse"):
        names = set(torch._C._dispatch_get_registrations_for_dispatch_key(source))
        names |= {"aten::copy_", "aten::convolution", "aten::convolution_backward"}
        names |= {"aten::native_layer_norm", "aten::native_group_norm"}
        for name in (each[6:] for each in names if each.startswith("aten::")):
            packet, _, overload = name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            alone = packet in _METADATA or packet == "set_"
            kernel = partial(op.redispatch, keys) if alone else partial(_run, packet, op)
            ops.impl(name, kernel, f"{target}PrivateUse1")
    return torch.device(NAME, 0)


def _gru_cell(inputs, hiddens, h, input_bias=None, hidden_bias=None):
    """torch asks every accelerator for this kernel, and the CPU has none."""
    if input_bias is not None:
        inputs, hiddens = inputs + input_bias, hiddens + hidden_bias
    (r, z, n), (hr, hz, hn) = inputs.chunk(3, 1), hiddens.chunk(3, 1)
    return (n + (r + hr).sigmoid() * hn).tanh().lerp(h, (z + hz).sigmoid()), h


def _host(x):
    """The same memory as a CPU tensor."""
    if x.device.type != NAME:
        return x
    if x.is_sparse:
        return _sparse(x, _host)
    empty, storage = torch.empty(0, dtype=x.dtype, device="cpu"), x.untyped_storage()
    return empty.set_(storage.host, x.storage_offset(), x.shape, x.stride())


def _device(x, into=None):
    """The same memory as a tensor on the device."""
    if x.dtype in _refused:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype (pretend).")
    if x.is_sparse:
        made = _sparse(x, _device)
        return (
            made
            if into is None
            else aten.copy_sparse_to_sparse_.default.redispatch(_SPARSE, into, made)
        )
    host, place = x.untyped_storage(), torch.device(NAME, 0)
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), place, host.nbytes())
    storage.host = host  # keeps the memory alive
    into = torch._C._acc.create_empty_tensor((0,), x.dtype) if into is None else into
    layout = x.storage_offset(), x.shape, x.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU, into, storage, *layout)


def _sparse(x, move):
    parts = move(x._indices()), move(x._values())
    return torch.sparse_coo_tensor(
        *parts, x.shape, is_coalesced=x.is_coalesced(), check_invariants=False
    )


def _run(name, op, *args, **kwargs):
    given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    _check(name, op, args, kwargs, given)
    hosts = {id(x): _host(x) for x in given}
    args, kwargs = tree_map_only(torch.Tensor, lambda x: hosts[id(x)], (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    declared = zip(op._schema.arguments, args, strict=False)
    number = any(str(a.type) == "Tensor" and not torch.is_tensor(x) for a, x in declared)
    random = torch.Tag.nondeterministic_seeded in op.tags
    if random:
        outer = torch.get_rng_state()
        torch.set_rng_state(generator.get_state())
    try:
        with torch.autocast("cpu", enabled=False):
            result = (op.overloadpacket if number else op)(*args, **kwargs)
    finally:
        if random:
            generator.set_state(torch.get_rng_state())
            torch.set_rng_state(outer)
    originals = {id(hosts[id(x)]): x for x in given}

    def back(y):
        if (x := originals.get(id(y))) is None:
            return _device(y)
        moved = x.is_sparse or (x.shape, x.stride(), x.data_ptr()) != (
            y.shape,
            y.stride(),
            y.data_ptr(),
        )
        return _device(y, x) if moved else x

    return tree_map_only(torch.Tensor, back, result)


def _check(name, op, args, kwargs, given):
    if any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    on_cpu = [x for x in given if x.device.type == "cpu"]
    if name == "copy_":
        return _count("to host" if args[0].is_cpu else "to device") if on_cpu else None
    if name in _INDEXING:
        indices = [x for x in args[1] if x is not None]
        if args[0].is_cpu:
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
            )
        on_cpu = [x for x in on_cpu if not any(x is index for index in indices)]
        for index in indices:
            if index.is_cpu or index.dtype == torch.bool:
                _count("to device" if index.is_cpu else "mask index")
    if torch.Tag.pointwise in op.tags or name in _TAKE_CPU_SCALARS:
        written = kwargs.get("out", args[0] if name.endswith("_") else None)
        on_cpu = [x for x in on_cpu if x.ndim or x is written]
    if on_cpu:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {NAME}:0 and cpu! ({op})"
        )
    if name in _WAITS:
        _count("item" if name == "_local_scalar_dense" else name)


def _count(kind):
    frame = sys._getframe()
    while frame.f_back and (
        frame.f_globals is globals() or frame.f_globals["__name__"].startswith("torch.")
    ):
        frame = frame.f_back
    syncs[kind, f"{frame.f_globals['__name__']}:{frame.f_lineno}"] += 1
