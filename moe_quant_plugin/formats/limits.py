"""The largest sizes that are served. Within them, no grid or 32-bit index of a kernel overflows."""

MAX_ROWS = 2**22  # the top-k sum has a grid row for every 512, of at most 65,535
MAX_COLUMNS = 2**20  # even padded 20-fold, a panel's codes take 32-bit offsets
MAX_MATRICES = 2**16  # packed together
MAX_EXPERTS = 4096  # of one call, as in csrc/kernels/sort.cuh
MAX_TOP_K = 64  # csrc/kernels/sum.cuh has a byte for each
MAX_SLOTS = 2**24  # rows of a call, or tokens times top-k; times top-k again, that stays below 2^31
MAX_RESULTS = 2**36  # of one GEMM; a full block has at least 256, so the blocks stay below 2^31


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
