"""One instantiation of a kernel template, and the source that is generated for it."""

from dataclasses import dataclass, field

from moe_quant_plugin.kernels.structs import StructLayout


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """What the runtime needs to compile and launch a kernel.

    `body` names a C++ type in `header` that has a `Params` struct, `kThreads`, `kSmemBytes` and `run(params)`. The
    generated source asserts all that the host assumes of it, so the two sides cannot drift apart.
    """

    name: str  # as a profiler shows it
    header: str
    body: str
    threads: int
    params: StructLayout = field(repr=False)
    shared_bytes: int = 0
    min_blocks: int = 1  # that must fit an SM together, which caps each thread's registers
    spare_bytes: int = field(default=0, compare=False)  # of shared memory, requested only to limit the blocks of an SM

    def source(self) -> str:
        return "\n".join(
            [
                f'#include "{self.header}"',
                f"namespace {self.name}_ {{",
                "using namespace mq;",
                f"using Body = {self.body};",
                "using Params = Body::Params;",
                f'static_assert(Body::kThreads == {self.threads}, "threads");',
                f'static_assert(Body::kSmemBytes == {self.shared_bytes}, "shared memory");',
                f'static_assert(sizeof(Params) == {self.params.size}, "parameters");',
                *(
                    f"static_assert(MQ_OFFSETOF(Params, {member.path}) == {member.offset} && "
                    f'sizeof(Params::{member.path}) == {member.size}, "{member.path}");'
                    for member in self.params.members
                ),
                "}",
                f"MQ_KERNEL({self.name}, {self.name}_::Body, {self.min_blocks})\n",
            ]
        )
