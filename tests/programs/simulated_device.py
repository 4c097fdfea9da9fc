"""A simulated accelerator, "sim", for machines without one. Import it before accelerate and transformers.

Its tensors are plain torch tensors of the PrivateUse1 backend whose bytes lie in host memory, so `is_cpu` is False,
`.numpy()` raises, and the code takes its accelerator paths. Each operator runs torch's CPU kernel. As on CUDA:
mixed devices and CPU generators raise; autocast follows CUDA's lists (read from torch's header); `nn.LSTM` keeps its
weights in one buffer and cannot be differentiated in evaluation mode. With SIM_LIKE=mps, float64 raises too.
It says nothing about memory, speed, NCCL or the kernels of a real device.
"""

import collections
import functools
import os
import re
from pathlib import Path

import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME, LIKE_MPS = "sim", os.environ.get("SIM_LIKE") == "mps"
aten, Key = torch.ops.aten, torch._C.DispatchKey
calls = collections.Counter()  # By operator; "to_host" counts the times that the host waits for the device.


class _Module(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def device(self, _):
        return torch.accelerator.device_index(None)


_setup_privateuseone_for_python_backend(NAME, _Module())
torch.autograd.set_multithreading_enabled(False)
DEVICE, _CPU = torch.device(NAME, 0), torch._C.DispatchKeySet(Key.CPU)
_library, _fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_SET = aten.set_.source_Storage_storage_offset


def _storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.host = host
    return storage


def _point_at(tensor, host):
    _SET.redispatch(_CPU, tensor, _storage(host.untyped_storage()), host.storage_offset(), host.shape, host.stride())
    return tensor


def _on_device(host):
    if LIKE_MPS and host.dtype == torch.float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    host = torch.empty(0, dtype=tensor.dtype)
    return host.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())


_TAKE_HOST_SCALARS = (
    "fill",
    "masked_fill",
    "index_fill",
    "index_put",
    "_index_put_impl",
    "_foreach",
    "_fused",
    "where",
)
_TAKE_HOST_INDICES = ("index", "index_put", "index_put_", "_index_put_impl_")
_WAIT = ("_local_scalar_dense", "nonzero", "masked_select", "equal")


def _kernel(op):
    name = op.overloadpacket.__name__
    takes_scalars = torch.Tag.pointwise in op.tags or name.startswith(_TAKE_HOST_SCALARS) or name[:2] == "__"
    tensor_places = [place for place, own in enumerate(op._schema.arguments) if str(own.type) == "Tensor"]

    def run(*args, **kwargs):
        calls[name] += 1
        calls["to_host"] += name in _WAIT
        given = {}

        def lower(value, may_be_on_host=False):
            if isinstance(value, torch.Tensor):
                if value.is_cpu and not may_be_on_host and not (takes_scalars and value.ndim == 0):
                    raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {NAME} and cpu")
                host = _on_host(value)
                given[id(host)] = (value, host)
                return host
            if isinstance(value, list | tuple):
                return [lower(part, may_be_on_host) for part in value]
            if isinstance(value, torch.Generator):
                raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
            return torch.device("cpu") if isinstance(value, torch.device) else value

        lowered = [lower(value, place == 1 and name in _TAKE_HOST_INDICES) for place, value in enumerate(args)]
        # The dispatcher hands Python a plain number for a tensor that was made from one.
        has_numbers = any(isinstance(args[place], int | float) for place in tensor_places if place < len(args))
        with torch.autocast("cpu", enabled=False):
            result = (op.overloadpacket if has_numbers else op)(
                *lowered, **{key: lower(value) for key, value in kwargs.items()}
            )
        for tensor, host in given.values():  # An `out` may have been resized.
            if tensor is not host and (tensor.shape != host.shape or tensor.data_ptr() != host.data_ptr()):
                _point_at(tensor, host)
        return pytree.tree_map_only(
            torch.Tensor, lambda host: given[id(host)][0] if id(host) in given else _on_device(host), result
        )

    return run


def _copy(source, target, non_blocking=False):
    calls["to_host"] += target.is_cpu
    calls["bytes_to_host"] += source.nbytes * target.is_cpu
    _on_host(target).copy_(_on_host(source))
    return target


def _convolution_backward(gradient, inputs, weight, *rest):
    return _kernel(aten.convolution_backward.default)(gradient, inputs, weight, [len(weight)], *rest)


_OWN = {
    "_copy_from": _copy,
    "convolution_overrideable": _kernel(aten.convolution.default),
    "convolution_backward_overrideable": _convolution_backward,
    "_fused_sdp_choice": lambda *args, **kwargs: 0,
}
_ONLY_METADATA = {
    "view",
    "as_strided",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "set_",
    "is_set_to",
}
_has = torch._C._dispatch_has_kernel_for_dispatch_key
for _name in torch._C._dispatch_get_all_op_names():
    _short = _name.removeprefix("aten::")
    _base, _, _overload = _short.partition(".")
    if _name == _short or _short in _OWN or not _has(_name, "CPU") or _has(_name, "CompositeImplicitAutograd"):
        continue
    _op = getattr(getattr(aten, _base), _overload or "default")
    _run = functools.partial(_op.redispatch, _CPU) if _base in _ONLY_METADATA else _kernel(_op)
    _library.impl(_short, _run, "PrivateUse1")
for _short, _run in _OWN.items():
    _library.impl(_short, _run, "PrivateUse1")


def _autocast(op, policy):
    def eligible(value):
        return isinstance(value, torch.Tensor) and not value.is_cpu and value.is_floating_point()

    def run(*args, **kwargs):
        dtype = torch.get_autocast_dtype(NAME) if policy == "LOWER_PRECISION_FP" else torch.float32
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(Key.AutocastPrivateUse1)):
            found = {value.dtype for value in pytree.tree_leaves((args, kwargs)) if eligible(value)}
            if policy != "PROMOTE" or torch.float32 in found:
                args, kwargs = pytree.tree_map(lambda v: v.to(dtype) if eligible(v) else v, (args, kwargs))
            return op(*args, **kwargs)

    return run


_fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text().replace("\\\n", " ")
for _policy, _list in re.findall(
    r"#define AT_FORALL_(LOWER_PRECISION_FP|FP32|FP32_SET_OPT_DTYPE|PROMOTE)\(_\)(.*)", _header
):
    for _base, _overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", _list):
        _op = getattr(getattr(aten, _base), _overload or "default")
        _library.impl(_op, _autocast(_op, _policy), "AutocastPrivateUse1")


def _lstm(self, inputs, state):
    """One layer, batch first, by cuDNN's rules."""
    if torch.is_grad_enabled() and not self.training:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    if not all(part.is_contiguous() for part in state):
        raise RuntimeError("rnn: hx is not contiguous")
    tensors = [inputs, state[0][0], state[1][0], *self._flat_weights]
    if torch.is_autocast_enabled(NAME):
        tensors = [tensor.half() for tensor in tensors]
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise RuntimeError("Input and hidden tensors are not the same dtype")
    (inputs, hidden, cell, w_ih, w_hh, b_ih, b_hh), outputs = tensors, []
    with torch.autocast(NAME, enabled=False):
        for step in (inputs @ w_ih.T + b_ih + b_hh).unbind(1):
            admit, keep, candidate, emit = (step + hidden @ w_hh.T).chunk(4, 1)
            cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
            outputs.append(hidden := emit.sigmoid() * cell.tanh())
    return torch.stack(outputs, 1), (hidden[None], cell[None])


def _flatten_parameters(self):
    weights = self._flat_weights
    if not LIKE_MPS and all(weight is not None and weight.device.type == NAME for weight in weights):
        buffer = torch.cat([weight.detach().flatten() for weight in weights])
        for weight, part in zip(weights, buffer.split([weight.numel() for weight in weights]), strict=True):
            weight.data = part.view_as(weight)


_lstm_on_cpu = torch.nn.LSTM.forward
torch.nn.LSTM.forward = lambda self, inputs, hx=None: (_lstm_on_cpu if inputs.is_cpu else _lstm)(self, inputs, hx)
torch.nn.LSTM.flatten_parameters = _flatten_parameters


def _gru_cell(self, inputs, hidden):
    """torch has a fused kernel for each real accelerator, and none for this one."""
    from_inputs = torch.nn.functional.linear(inputs, self.weight_ih, self.bias_ih).chunk(3, 1)
    from_hidden = torch.nn.functional.linear(hidden, self.weight_hh, self.bias_hh).chunk(3, 1)
    reset, update = ((from_inputs[gate] + from_hidden[gate]).sigmoid() for gate in (0, 1))
    return torch.lerp((from_inputs[2] + reset * from_hidden[2]).tanh(), hidden, update)


torch.nn.GRUCell.forward = _gru_cell

# The backend has no allocator of its own, and transformers knows only real devices.
torch.Tensor.pin_memory = lambda self, *args: self.clone()
_clone = torch.UntypedStorage.clone
torch.UntypedStorage.clone = lambda self: _storage(self.host.clone()) if hasattr(self, "host") else _clone(self)
torch.UntypedStorage.cpu = lambda self: getattr(self, "host", self)
torch.accelerator.empty_cache = torch.accelerator.synchronize = lambda *args: None
torch.serialization.register_package(0, lambda storage: "cpu" if storage.device.type == NAME else None, lambda *_: None)
os.environ.setdefault("USE_HUB_KERNELS", "NO")  # The kernels package refuses a device that it does not know.

import accelerate.accelerator  # noqa: E402
import peft  # noqa: E402
import transformers.training_args  # noqa: E402

accelerate.accelerator.is_bf16_available = transformers.training_args.is_torch_bf16_gpu_available = lambda *_: True
# Not through the environment, which other processes inherit without the device.
accelerate.PartialState.default_device = DEVICE
peft.peft_model.infer_device = lambda: "cpu"  # safetensors reads straight onto real devices only.
transformers.TrainingArguments.device = property(lambda self: self._setup_devices and self.distributed_state.device)
