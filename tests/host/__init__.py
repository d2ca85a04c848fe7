"""The host build: the kernels' real source, compiled with g++ and run on the CPU.

ptx/ holds a C++ twin of each header in csrc/ptx/, and machine/ the simulated GPU that the twins call. It is stricter
than a real one. These fail a launch with a `KernelFault`:

- a misaligned or wild access, and a write just outside the block's shared memory;
- a store to shared memory that an asynchronous copy has yet to reach;
- a warp operation that not all 32 lanes join;
- a block that never calls `pdl_wait`, or calls `pdl_launch_dependents` first.

These put NaN into the result: reading shared memory before it is written, before the copy to it has been waited
for, or without a barrier. `Guarded` does the same for outputs and scratch, and `run_sanitized` finds any access
outside a tensor.

`OverlappingDevice` shows a read that comes before `pdl_wait`. Blocks run one at a time, so only a GPU can show a
missing fence between blocks, and a block that spins on another would never end.
"""

from host.device import H100, HostDevice, KernelFault, OverlappingDevice
from host.guarded import Guarded
from host.sanitizer import UNDER_SANITIZER, run_sanitized

__all__ = ["H100", "UNDER_SANITIZER", "Guarded", "HostDevice", "KernelFault", "OverlappingDevice", "run_sanitized"]
