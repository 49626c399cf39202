"""A GPU that is not there: tensors that claim the meta device, but hold values on the CPU.

So the branches for a GPU run with real values, on real ranks, with Triton's kernels in its
interpreter. Mixed devices raise, and waits are recorded. It shows nothing of speed, races, cuDNN,
NCCL or autocast, which leaves these tensors in fp32.
"""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from recognition.benchmark.head.launches import makes_host_wait, tensors_in

DEVICE, CPU = torch.device("meta"), torch.device("cpu")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        self = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError("A pretend tensor was used outside `pretending`.")

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnDevice({self.host})"


def hosts(values):
    return tree_map_only(OnDevice, lambda tensor: tensor.host, values)


class Device(TorchDispatchMode):
    """`events` has the operators' and kernels' names, and those of the host's waits.

    "wait: ..." is for all that is queued, and "read N" only for the first N events.
    """

    def __init__(self):
        super().__init__()
        self.events = []

    @property
    def waits(self):
        return [event for event in self.events if event.startswith("wait")]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, dict(kwargs or {})
        operands = tensors_in((args, kwargs))
        ours = {id(own.host): own for own in operands if isinstance(own, OnDevice)}
        target = kwargs.get("device") or (DEVICE if ours else CPU)
        if not ours and target != DEVICE:
            return func(*args, **kwargs)
        if ours and name != "copy_" and any(own.is_cpu and own.dim() for own in operands):
            raise RuntimeError(f"{func} mixes devices.")
        # A collective hands DDP the host's side of a bucket, which DDP copies onto itself.
        is_self_copy = name == "copy_" and hosts(args[0]).data_ptr() == hosts(args[1]).data_ptr()
        if makes_host_wait(name, args, kwargs) and not is_self_copy:
            self.events.append(f"wait: {name} in {_caller()}")
        self.events.append(name)
        args, kwargs = hosts((args, kwargs | ({"device": CPU} if "device" in kwargs else {})))
        if func is torch.ops.aten.mm.dtype:
            result = args[0].float() @ args[1].float()
        else:
            result = func(*args, **kwargs)
        if name == "_to_copy" and target == CPU:
            return result
        if func._schema.is_mutable or func.namespace == "c10d":
            return tree_map_only(torch.Tensor, lambda own: ours.get(id(own), own), result)
        return tree_map_only(torch.Tensor, OnDevice, result)


def _caller():
    frame = sys._getframe()
    while frame.f_back and "/recognition/" not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame.f_code.co_qualname


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    device = property(lambda self: self._device)


@contextmanager
def pretending():
    """The process must have had TRITON_INTERPRET=1 from its start."""
    from recognition.head.kernels import Kernels, gpu

    device, autocast = Device(), torch.autocast

    class Event:
        def __init__(self, enable_timing=False):
            self.position = None

        def record(self, stream=None):
            self.position = len(device.events)

        def synchronize(self):
            device.events.append(f"read {self.position}")

        def query(self):
            return True

        def elapsed_time(self, later):
            return later.position - self.position

    class Interpreted(gpu.TritonKernels):
        def launch(self, kernel, grid, *arguments, **named):
            assert all(isinstance(own, OnDevice) for own in tensors_in(arguments)), kernel
            device.events.append(kernel.__name__)
            with _disable_current_modes():
                super().launch(kernel, grid, *hosts(arguments), **named)

    def choose_kernels(on, dtype, width, product_dtype, fused):
        return (Interpreted if fused and on == DEVICE else Kernels)(on)

    replacements = {
        # Assigning to `data` would leave a parameter with its old values on the host.
        "torch.__future__._overwrite_module_params_on_conversion": True,
        "torch.cuda.Event": Event,
        "torch.cuda.current_stream": lambda on: None,
        "torch.autocast": lambda kind, *more, **named: autocast("cpu", *more, **named),
        "torch.optim.sgd._device_dtype_check_for_fused": lambda tensor: None,
        "torch.optim.adam._device_dtype_check_for_fused": lambda tensor: None,
        "recognition.head.partial_fc.choose_kernels": choose_kernels,
        "recognition.head.kernels.records.has_fp32_output": lambda on: on == DEVICE,
        "recognition.training.memory.backbone_needs": lambda *_: [],
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        stack.enter_context(mock.patch.object(torch, "Generator", Generator))
        yield stack.enter_context(device)
