"""The shapes of a block's share of a GEMM, for each main loop, and what they take of an SM."""

from dataclasses import astuple, dataclass
from typing import ClassVar

from moe_quant_plugin.formats.layout import CHUNK_COLUMNS, PANEL_ROWS, TILE_ROWS, Format, ceil_div, round_up
from moe_quant_plugin.runtime.kernel import Card

MAX_UNSORTED_SLOTS = 128  # as in csrc/schedule/indexed.cuh
MAX_CUDA_CORE_TOKENS = 4
RESERVED_SHARED_BYTES = 1024  # what the driver adds to each block
_REGISTERS_PER_SM = 65536
_MAX_WGMMA_STAGES = 12
_TOKEN_BYTES = {
    "16bit": 256,
    "fp8": 132,
    "fp8_rows": 128,
    "int8": 128,
}  # 128 columns, with their scale if they have one


@dataclass(frozen=True)
class MarlinTile:
    """See csrc/mainloop/marlin.cuh."""

    row_warps: int
    token_warps: int
    depth_warps: int
    warp_row_tiles: int
    warp_token_tiles: int
    warp_chunks: int
    stages: int
    short_sums: bool = False

    def __str__(self) -> str:
        return (
            f"marlin_{self.rows}x{self.tokens}_" + "_".join(map(str, astuple(self)[:-1])) + "_short" * self.short_sums
        )

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.token_warps * self.depth_warps

    @property
    def rows(self) -> int:
        return TILE_ROWS * self.row_warps * self.warp_row_tiles

    @property
    def tokens(self) -> int:
        return 8 * self.token_warps * self.warp_token_tiles

    @property
    def stage_chunks(self) -> int:
        return self.depth_warps * self.warp_chunks

    def shared_bytes(self, form: Format, indexed: bool, activations: str) -> int:
        ring = self.stages * round_up(self._stage_bytes(form, activations), 128)
        is_staged = self.depth_warps > 1 or self.tokens <= 16
        sums = (
            4
            * self.depth_warps
            * (self.tokens if is_staged else 1)
            * (self.rows + (2 if self.rows == TILE_ROWS else 4))
        )
        schedule = 4 * MAX_UNSORTED_SLOTS + MAX_UNSORTED_SLOTS // 4 if indexed else 0
        per_token = {"16bit": 8 + 4 * self.short_sums, "fp8": 16}.get(activations, 12)
        return max(ring, sums) + 8 * self.rows + per_token * self.tokens + schedule

    def _stage_bytes(self, form: Format, activations: str) -> int:
        weights = self.rows // TILE_ROWS * (form.tile_bytes + form.record_bytes)
        return self.stage_chunks * (_TOKEN_BYTES[activations] // 2 * self.tokens + weights)

    def registers(self, form: Format, activations: str, card: Card) -> int:
        """What a thread needs for its addresses, sums, decoded weights, runs and, on Turing, a stage in flight."""
        fragment = 8 + form.weight_type.bits + 2 * form.groups_per_record + 12 * form.scales_sums
        in_flight = self._stage_bytes(form, activations) // (2 * self.threads) + 8 if card.arch < 80 else 0
        ahead = self.warp_token_tiles // 8 * 8  # activations that are loaded early
        runs = 48 * self.short_sums
        if activations != "16bit":
            runs = 24 + 24 * form.groups_per_record * (form.record_bytes > 0)
            runs += 6 * self.warp_token_tiles * activations.startswith("fp8")
        return round_up(56 + self.warp_row_tiles * (5 * self.warp_token_tiles + fragment) + in_flight + runs + ahead, 8)

    def has_registers(self, form: Format, activations: str, card: Card) -> bool:
        """The count is generous: the assembler gets by with up to a sixth fewer."""
        return self.registers(form, activations, card) <= min(256, _REGISTERS_PER_SM // self.threads) * 19 / 16

    def resident_blocks(self, form: Format, indexed: bool, activations: str, card: Card, thrift: float = 1) -> int:
        """How many blocks share an SM, if they take this share of the registers that they are allowed."""
        registers = min(256, round_up(int(self.registers(form, activations, card) * thrift), 8))
        by_memory = card.shared_per_sm // (self.shared_bytes(form, indexed, activations) + RESERVED_SHARED_BYTES)
        by_registers = _REGISTERS_PER_SM // (self.threads * registers)
        return max(1, min(by_memory, by_registers, (1024 if card.arch < 80 else 1536) // self.threads))


@dataclass(frozen=True)
class WgmmaTile:
    """See csrc/mainloop/ring.cuh. A block has an SM to itself, and as many stages as fit."""

    row_groups: int
    depth_groups: int
    warp_row_tiles: int
    tokens: int
    widths: int

    def __str__(self) -> str:
        return f"wgmma_{self.rows}x{self.tokens}_{self.row_groups}_{self.depth_groups}_{self.widths}"

    @property
    def warpgroups(self) -> int:
        return self.row_groups * self.depth_groups

    @property
    def teams(self) -> int:
        return min(max(self.depth_groups, self.warpgroups // 2), 128 // self.tokens)

    @property
    def threads(self) -> int:
        return 128 * (1 + self.warpgroups)

    @property
    def rows(self) -> int:
        return PANEL_ROWS * self.row_groups * self.warp_row_tiles

    @property
    def has_registers_to_promote(self) -> bool:
        """Whether a thread can hold a second set of sums beside 128 columns of 16-bit weights and its addresses."""
        return (self.warp_row_tiles + 1) * self.tokens // 2 + 56 <= {2: 232, 4: 104}[self.warpgroups]

    def stages(self, form: Format, activations: str, card: Card) -> int:
        counts = range(2 * self.depth_groups, _MAX_WGMMA_STAGES + 1, max(self.depth_groups, self.teams))
        return max(
            (n for n in counts if self.shared_bytes(form, activations, n) <= card.shared_per_block), default=counts[0]
        )

    def shared_bytes(self, form: Format, activations: str, stages: int) -> int:
        tiles = self.rows // TILE_ROWS
        records = max(16, tiles * form.record_bytes * (1 if form.group == 2 * CHUNK_COLUMNS else 2))
        values = _TOKEN_BYTES[activations] * self.tokens + 16 * (activations != "fp8")
        stage = round_up(values + 2 * tiles * form.tile_bytes + records, 1024)
        job = 8 * self.rows + 16 * self.tokens + 16
        partial_sums = max(16, 4 * (self.depth_groups - 1) * self.rows * self.tokens)
        return round_up(stages * (stage + 16) + 2 * (job + 20) + partial_sums, 1024)


@dataclass(frozen=True)
class DirectTile(WgmmaTile):
    """See csrc/mainloop/direct.cuh. It has two row groups, one depth group, 128 tokens and two widths."""

    def __str__(self) -> str:
        return f"direct_{self.rows}x{self.tokens}"


@dataclass(frozen=True)
class CudaCoreTile:
    """See csrc/mainloop/cuda_cores.cuh. A call has exactly this many tokens."""

    tokens: int
    warps: int
    rows: ClassVar[int] = TILE_ROWS

    @staticmethod
    def for_rows(rows: int, tokens: int, card: Card) -> "CudaCoreTile":
        """A block that has an SM to itself needs more warps to keep its loads in flight."""
        return CudaCoreTile(tokens, 16 if ceil_div(rows, TILE_ROWS) <= card.sms else 8)

    @staticmethod
    def all() -> list["CudaCoreTile"]:
        return [CudaCoreTile(tokens, warps) for tokens in range(1, MAX_CUDA_CORE_TOKENS + 1) for warps in (8, 16)]

    def __str__(self) -> str:
        return f"cuda_cores_{self.rows}x{self.tokens}_{self.warps}"

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def shared_bytes(self) -> int:
        return 4 * self.warps * self.tokens * (CHUNK_COLUMNS + self.rows)


TensorCoreTile = MarlinTile | WgmmaTile
Tile = TensorCoreTile | CudaCoreTile
