"""A stand-in for a CUDA card. The CPU does the arithmetic, and a call fails where CUDA would refuse it.

A tensor counts as on the card while its storage carries a mark, so views and parameters' data share their place.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fedlens import devices

CARD = torch.device("cuda:0")
NAME = "Pretend card"
_SEEN_AS = {"device": CARD, "is_cuda": True, "is_cpu": False}
_CROSSING = ("copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as")
_HOST_ONLY = ("numpy", "__array__", "_linear_pointwise")
_PRODUCTS = ("matmul", "mm", "bmm", "einsum")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf) and not torch.nn.parameter.is_lazy(leaf)]


def _memory(tensor):
    wrapped = _functorch.is_functorch_wrapped_tensor(tensor)
    return _memory(_functorch.get_unwrapped(tensor)) if wrapped else tensor.untyped_storage()


def _on_card(tensor):
    return not torch.nn.parameter.is_lazy(tensor) and hasattr(_memory(tensor), "on_card")


def _wanted(name, args, kwargs):
    """Whether a call asks for the card, or None if it names no device."""
    if name in ("cpu", "cuda"):
        return name == "cuda"
    given = [kwargs.get("device"), *(args[1:] if name == "to" else ())]
    places = [torch.device(one).type for one in given if isinstance(one, str | torch.device)]
    return places[0] == "cuda" if places and places[0] != "meta" and name != "_parse_to" else None


def _no_backward(_gradient):
    raise RuntimeError("cuDNN differentiates a recurrent layer in training mode only")


class Card(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls, self.most_bytes_sent = 0, 0

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__" and getattr(function.__self__, "__name__", "") in _SEEN_AS and _on_card(args[0]):
            return _SEEN_AS[function.__self__.__name__]
        if (wanted := _wanted(name, args, kwargs)) is not None:
            return self._transfer(function, name, args, kwargs, wanted)
        operands = _tensors((args, kwargs))
        if not any(map(_on_card, operands)):
            return function(*args, **kwargs)
        self._check(name, args, kwargs, operands)
        result = function(*args, **kwargs)
        if name in _RECURRENT and torch.backends.cudnn.enabled and not args[-3] and result[0].requires_grad:
            result[0].register_hook(_no_backward)
        return result if name in _CROSSING and not _on_card(operands[0]) else self._marked(result)

    def _transfer(self, function, name, args, kwargs, to_card):
        if name in ("to", "cpu", "cuda"):
            kinds = [one for one in (*args, *kwargs.values()) if isinstance(one, torch.dtype)]
            result = args[0].to(dtype=kinds[0] if kinds else args[0].dtype)
        else:
            result = function(*args, **kwargs | {"device": "cpu"})
        if torch.is_tensor(result) and _on_card(result) != to_card and name in ("to", "cpu", "cuda", "as_tensor"):
            result = result.clone()
            if to_card and result.dtype == torch.uint8:
                self.most_bytes_sent = max(self.most_bytes_sent, result.numel())
        return self._marked(result) if to_card else result

    def _check(self, name, args, kwargs, operands):
        if name in _HOST_ONLY or kwargs.get("generator"):
            raise TypeError(f"{name} takes no tensor on the card")
        if name in _PRODUCTS and not operands[0].is_floating_point():
            raise RuntimeError(f"The card has no {name} of integers")
        if name in ("__getitem__", "__setitem__") and _on_card(args[0]):
            operands = _tensors(args[2:])  # an index may be on the host
        if name not in _CROSSING and any(one.ndim and not _on_card(one) for one in operands):
            raise RuntimeError(f"{name} got tensors on two devices")

    def _marked(self, result):
        self.calls += 1
        for tensor in _tensors(result):
            _memory(tensor).on_card = True
        return result


@contextmanager
def pretend_gpu():
    """Within it, fedlens finds one card. torch's own modules, but for the functions below, still find none."""
    found = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 1,
        set_device=lambda _device: None,
        get_device_name=lambda _device: NAME,
    )

    class Torch:
        cuda = found

        def __getattr__(self, name):
            return getattr(torch, name)

    with ExitStack() as stack:
        stack.enter_context(patch.multiple(devices, torch=Torch(), _chosen=None))
        draws = {"get_rng_state": lambda _device: None, "set_rng_state": lambda *_: None, "manual_seed": lambda _: None}
        stack.enter_context(patch.multiple(torch.cuda, **draws))
        # A CUDA build of torch would hand a recurrent layer's weights to the real cuDNN.
        stack.enter_context(patch.object(torch.backends.cudnn, "is_acceptable", lambda _tensor: False))
        stack.callback(torch.use_deterministic_algorithms, False)
        yield stack.enter_context(Card())
