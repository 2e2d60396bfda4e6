"""What weights in panels need of `NumbaKernels`."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from tartlet_backend.kernels.cpu.instructions import InstructionSet


class Processor(Protocol):
    input_dtype: torch.dtype
    instructions: InstructionSet

    @property
    def issue(self) -> Callable[..., None]: ...

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype: ...

    def weight_memory(self, size: int) -> Tensor: ...
