"""The largest sizes that are served. Within them, no grid or 32-bit index of a kernel overflows."""

MAX_ROWS = 2**22  # the reduce kernel has a block along grid y for every 512 rows, and y is at most 65,535
MAX_COLUMNS = 2**20  # offsets within a panel fit 32 bits, even if activation order pads it 20-fold
MAX_MATRICES = 2**16  # packed together
MAX_EXPERTS = 4096  # of one call, as in csrc/kernels/sort_slots.cuh
MAX_TOP_K = 64  # csrc/kernels/reduce_partials.cuh has a byte of shared memory for each
MAX_SLOTS = 2**24  # M, or tokens times top-k; Input::row_of needs this times top-k to stay below 2^31
MAX_RESULTS = 2**36  # M times N; a full block has at least 256 results, so a grid stays below 2^31 blocks


def check_matrix(matrices: int, rows: int, columns: int) -> None:
    if not (1 <= matrices <= MAX_MATRICES and 1 <= rows <= MAX_ROWS and 1 <= columns <= MAX_COLUMNS):
        raise ValueError(
            f"the limits are 1 to {MAX_MATRICES:,} matrices of 1 to {MAX_ROWS:,} rows and 1 to {MAX_COLUMNS:,} "
            f"columns; got {matrices:,} of {rows:,} by {columns:,}. Split larger weights, as among more ranks"
        )


def check_routing(experts: int, top_k: int) -> None:
    if not (1 <= experts <= MAX_EXPERTS and 1 <= top_k <= MAX_TOP_K):
        raise ValueError(
            f"the limits are 1 to {MAX_EXPERTS:,} experts on a device and top-k 1 to {MAX_TOP_K}; got {experts:,} and "
            f"top-k {top_k:,}. Split the experts among more ranks, or the choices among more calls"
        )


def check_call(slots: int, rows: int) -> None:
    """For a GEMM of `slots` rows of activations, by weights of `rows` rows."""
    if slots > MAX_SLOTS or slots * rows > MAX_RESULTS:
        raise ValueError(
            f"the limits are {MAX_SLOTS:,} rows a call (tokens times top-k, for experts) and {MAX_RESULTS:,} results; "
            f"got {slots:,} rows of {rows:,} results each. Split the call"
        )
