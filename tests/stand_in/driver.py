"""A stand-in for Triton's CUDA driver.

With it, a launch binds its arguments, specializes, compiles to machine code and checks the shared
memory as it does on that GPU. Only the last call is left out, so no kernel computes anything.
"""

import re
import subprocess
import tempfile

import triton
from triton.backends.compiler import GPUTarget

MOST_BLOCKS = 2**31 - 1, 65535, 65535
REGISTERS = 65536  # Of a block.


class StandInDriver:
    def __init__(self, architecture, shared_memory):
        self.target, self.shared_memory = GPUTarget("cuda", architecture, 32), shared_memory
        self.utils = self
        self.loaded, self.launched = [], {}  # What each kernel takes; the second by its identity.

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": self.shared_memory}

    def load_binary(self, name, binary, shared, device):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(binary)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        kernel = {"name": name, "shared": shared, "registers": registers, "spills": stack // 4}
        self.loaded.append(kernel)
        return object(), kernel, registers, kernel["spills"], min(1024, REGISTERS // registers)

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, kernel, *arguments):
            grid = x, y, z
            assert all(0 < n <= most for n, most in zip(grid, MOST_BLOCKS, strict=True)), grid
            self.launched[id(kernel)] = kernel
            kernel["takes"] = [x for x, kind in source.signature.items() if kind != "constexpr"]

        return launch
