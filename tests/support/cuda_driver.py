"""A stand-in for NVIDIA's driver library, which answers as an H100 does. The real NVRTC compiles for it.

It checks how it is called, keeps device memory on the host, and runs each launch on the OpenCL device.
That tests our host code, and says nothing about the machine code that NVRTC made.
"""

import ctypes
import itertools
import re
import struct
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np

from layerlag.kernels import gpu
from layerlag.kernels.gpu import cuda, nvrtc

_INVALID_VALUE, _OUT_OF_MEMORY, _INVALID_IMAGE = 1, 2, 200
_ERRORS = {1: b"CUDA_ERROR_INVALID_VALUE", 2: b"CUDA_ERROR_OUT_OF_MEMORY", 200: b"CUDA_ERROR_INVALID_IMAGE"}
_ERRORS[803] = b"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"
_OUT, _INT_OUT = POINTER(c_void_p), POINTER(c_int)
# The layout of CUDA_KERNEL_NODE_PARAMS_v2: a function, seven sizes, and four pointers.
_KERNEL_NODE = "P7I4P"


def takes(*types):
    def mark(method):
        method.prototype = ctypes.CFUNCTYPE(c_int, *types)
        return method

    return mark


class StandInDriver:
    version = 13000
    capability = 9, 0
    multiprocessors = 132
    largest_allocation = 1 << 26
    # How far the GPU's clock advances during each call from the host, each event and each kernel.
    call_ms, event_ms, kernel_ms = 0.01, 0.001, 0.004
    cold_ms = 0.0  # added to the first launch of each program

    def __init__(self):
        self.memory, self.graphs, self.contexts, self.faults = {}, {}, [], []
        self.launched = None  # the blocks of the last launch, and the threads in each
        self._images, self._objects, self._callbacks, self._warm = {}, {}, [], []
        # Like real handles, these don't fit in 32 bits.
        self._handles = itertools.count(0x7F00_0000_0000, 8)
        self._context, self._clock, self._busy = next(self._handles), 0.0, False
        self._opencl, self._compile = gpu.open_device("opencl"), nvrtc.compile_for

    def install(self, assign=setattr):
        """Put this in the real driver's place. To have that undone, pass monkeypatch.setattr."""
        functions = {name: self._export(name) for name in dir(self) if name.startswith("cu")}
        assign(cuda, "_driver", lambda: SimpleNamespace(**functions))
        assign(nvrtc, "compile_for", self._compile_and_record)
        assign(cuda, "open_device", cuda.cache(cuda.open_device.__wrapped__))
        return self

    def _compile_and_record(self, source, capability, flush):
        image = self._compile(source, capability, flush)
        assert divmod(capability, 10) == self.capability
        self._images[image] = source, flush, nvrtc.compile_ptx(source, capability, flush).decode()
        return image

    def _export(self, name):
        """A C function that has no declared argument types, like one that ctypes finds in a library."""
        method = getattr(self, name)

        def checked(*arguments):
            self._clock += self.call_ms
            try:
                assert self.contexts or re.match("cu(Init|Driver|Device|CtxPush|GetError)", name), (
                    "no context"
                )
                return method(*arguments) or 0
            except Exception as error:
                self.faults.append(f"{name}: {error!r}")
                return _INVALID_VALUE

        self._callbacks.append(method.prototype(checked))
        function = ctypes.cast(self._callbacks[-1], ctypes.CFUNCTYPE(c_int))
        function.argtypes = None
        return function

    def _add(self, table, value):
        table[handle := next(self._handles)] = value
        return handle

    @takes(c_int, POINTER(c_char_p))
    def cuGetErrorName(self, status, name):
        name[0] = _ERRORS[status]

    @takes(c_uint)
    def cuInit(self, flags):
        assert flags == 0

    @takes(_INT_OUT)
    def cuDriverGetVersion(self, version):
        version[0] = self.version

    @takes(_INT_OUT)
    def cuDeviceGetCount(self, count):
        count[0] = 1

    @takes(_INT_OUT, c_int)
    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    @takes(c_void_p, c_int, c_int)
    def cuDeviceGetName(self, name, length, device):
        ctypes.memmove(name, b"Stand-in\0", min(9, length))

    @takes(_INT_OUT, c_int, c_int)
    def cuDeviceGetAttribute(self, value, attribute, device):
        major, minor = self.capability
        value[0] = {1: 1024, 16: self.multiprocessors, 75: major, 76: minor}[attribute]

    @takes(_OUT, c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = self._context

    @takes(c_void_p)
    def cuCtxPushCurrent_v2(self, context):
        assert context == self._context
        self.contexts.append(context)

    @takes(_OUT)
    def cuCtxPopCurrent_v2(self, context):
        context[0] = self.contexts.pop()

    @takes(_OUT, c_size_t)
    def cuMemAlloc_v2(self, address, size):
        if size > self.largest_allocation:
            return _OUT_OF_MEMORY
        address[0] = self._add(self.memory, np.zeros(size, np.uint8))
        return 0

    @takes(c_void_p)
    def cuMemFree_v2(self, address):
        del self.memory[address]

    @takes(c_void_p, c_void_p, c_size_t)
    def cuMemcpyHtoD_v2(self, address, host, size):
        assert size == self.memory[address].size
        ctypes.memmove(self.memory[address].ctypes.data, host, size)

    @takes(c_void_p, c_void_p, c_size_t)
    def cuMemcpyDtoH_v2(self, host, address, size):
        assert size == self.memory[address].size
        ctypes.memmove(host, self.memory[address].ctypes.data, size)

    @takes(_OUT, c_void_p)
    def cuModuleLoadData(self, module, address):
        def is_there(image):
            return all(ctypes.string_at(address + at, 1) == image[at : at + 1] for at in range(len(image)))

        if nvrtc.major_version() > self.version // 1000:
            return _INVALID_IMAGE
        module[0] = self._add(self._objects, self._images[next(filter(is_there, reversed(self._images)))])
        return 0

    @takes(_OUT, c_void_p, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        source, flush, ptx = self._objects[module]
        parameters = re.search(rf"\.entry {name.decode()}\((.*?)\)", ptx, re.S)[1]
        widths = re.findall(r"\.param \.\w(\d+)", parameters)
        function[0] = self._add(self._objects, (self._opencl.compile(source, name.decode(), flush), widths))

    @takes(_OUT, c_uint)
    def cuEventCreate(self, event, flags):
        assert flags == 0
        event[0] = self._add(self._objects, None)

    @takes(POINTER(c_float), c_void_p, c_void_p)
    def cuEventElapsedTime(self, milliseconds, start, end):
        assert not self._busy, "the events are not ready"
        milliseconds[0] = self._objects[end] - self._objects[start]

    @takes(_OUT, c_uint)
    def cuGraphCreate(self, graph, flags):
        assert flags == 0
        graph[0] = self._add(self.graphs, {})

    def _add_node(self, graph, dependencies, count, step):
        nodes = self.graphs[graph]
        assert [dependencies[index] for index in range(count)] == list(nodes)[-1:], "the graph is no chain"
        return self._add(nodes, step)

    @takes(_OUT, c_void_p, _OUT, c_size_t, c_void_p)
    def cuGraphAddEventRecordNode(self, node, graph, dependencies, count, event):
        assert event in self._objects
        node[0] = self._add_node(graph, dependencies, count, event)

    @takes(_OUT, c_void_p, _OUT, c_size_t, c_void_p)
    def cuGraphAddKernelNode_v2(self, node, graph, dependencies, count, fields):
        fields = struct.unpack(_KERNEL_NODE, ctypes.string_at(fields, struct.calcsize(_KERNEL_NODE)))
        function, grid, gy, gz, block, by, bz, shared, parameters, *unused = fields
        assert gy == gz == by == bz == 1 and grid > 0 and 0 < block <= 1024 and not shared and not any(unused)
        program, widths = self._objects[function]
        pointers = (c_void_p * len(widths)).from_address(parameters)
        kinds = [c_uint64 if width == "64" else c_int for width in widths]
        values = [kind.from_address(pointer).value for kind, pointer in zip(kinds, pointers, strict=True)]
        addresses = [value for value, kind in zip(values, kinds, strict=True) if kind is c_uint64]
        node[0] = self._add_node(graph, dependencies, count, (program, grid, block, values, addresses))

    @takes(_OUT, c_void_p, c_uint64)
    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        assert flags == 0
        executable[0] = self._add(self.graphs, list(self.graphs[graph].values()))

    @takes(c_void_p)
    def cuGraphDestroy(self, graph):
        assert isinstance(self.graphs.pop(graph), dict)

    @takes(c_void_p)
    def cuGraphExecDestroy(self, executable):
        assert isinstance(self.graphs.pop(executable), list)

    @takes(c_void_p, c_void_p)
    def cuGraphLaunch(self, executable, stream):
        assert stream is None
        self._busy = True
        for previous, step in itertools.pairwise([None, *self.graphs[executable]]):
            if isinstance(step, int):
                self._objects[step] = self._clock
            elif step != previous:  # a repeat would give the same result, and only make the tests slower
                self._launch(*step)
            self._clock += self.event_ms if isinstance(step, int) else self.kernel_ms

    def _launch(self, program, grid, block, values, addresses):
        self.launched = grid, block
        if not any(program is each for each in self._warm):
            self._warm.append(program)
            self._clock += self.cold_ms
        buffers = {address: self._opencl.upload(self.memory[address]) for address in addresses}
        self._opencl.bind(program, grid * block, block, [buffers.get(value, value) for value in values])()
        for address, buffer in buffers.items():
            self._opencl.download(buffer, self.memory[address])

    @takes(c_void_p)
    def cuStreamSynchronize(self, stream):
        assert stream is None
        self._busy = False
