"""A device that keeps its data on the CPU, and refuses what a real GPU would.

That is an operation on tensors of both devices and, like Apple's, float64 and complex128. It says
nothing of any GPU's own kernels. Importing it changes torch for the whole process.
"""

from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
torch.pretend.synchronize = lambda *_: None
DEVICE, aten = torch.device("pretend", 0), torch.ops.aten
MAY_MIX = {
    aten.copy_,
    aten._to_copy,
    aten.index,
    aten.index_put_,
    aten.index_put,
    aten._index_put_impl_,
}


class Pretend(torch.Tensor):
    @staticmethod
    def __new__(cls, data):
        if data.dtype in (torch.float64, torch.complex128):
            raise TypeError(f"The device has no {data.dtype}.")
        layout = {"strides": data.stride(), "storage_offset": data.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, data.shape, dtype=data.dtype, device=DEVICE, **layout
        )
        self.held = data
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        return run(function, *arguments, **(options or {}))

    def tolist(self):
        return self.held.tolist()

    def __deepcopy__(self, memo):
        copied = Pretend(self.held.clone()).requires_grad_(self.requires_grad)
        copied._is_param = getattr(self, "_is_param", False)
        return copied


def run(function, *arguments, **options):
    tensors = [each for each in tree_leaves((arguments, options)) if torch.is_tensor(each)]
    on_cpu = [each for each in tensors if not isinstance(each, Pretend) and each.ndim]
    indexes_the_cpu = function.overloadpacket is aten.index and not isinstance(
        arguments[0], Pretend
    )
    if on_cpu and (function.overloadpacket not in MAY_MIX or indexes_the_cpu):
        raise RuntimeError(f"{function} was given tensors on two devices.")
    leaves_it = options.get("device") is not None and options["device"].type == "cpu"
    options |= {"device": torch.device("cpu")} if "device" in options else {}
    plain, named = tree_map_only(Pretend, lambda each: each.held, (arguments, options))
    result = function(*plain, **named)
    originals = {id(getattr(each, "held", each)): each for each in tensors}

    def wrap(each):
        if function._schema.is_mutable and id(each) in originals:
            return originals[id(each)]
        return each if leaves_it else Pretend(each)

    return tree_map_only(torch.Tensor, wrap, result)


kernels = torch.library.Library("_", "IMPL")
kernels.fallback(run, "PrivateUse1")
copies = torch.library.Library("aten", "IMPL")
copies.impl(
    "_copy_from",
    lambda source, target, non_blocking=False: run(aten.copy_.default, target, source),
    "PrivateUse1",
)
# Within a dispatch mode, torch finds no fallback for what `torch.tensor` calls.
copies.impl("empty_strided", partial(run, aten.empty_strided.default), "PrivateUse1")
torch.__future__.set_overwrite_module_params_on_conversion(True)
