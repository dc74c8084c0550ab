// What all kernels share. Each struct that the host fills has its twin in params.rs.

typedef unsigned int u32;
typedef unsigned long long u64;

// Room for three blocks at a time leaves a thread 80 registers, which is enough not to spill.
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, 3) void
#define INLINE static __device__ __forceinline__

constexpr u32 THREADS = 256;
constexpr u32 WARP = 32;
constexpr u32 WARPS = THREADS / WARP;
constexpr u32 ALL_LANES = 0xffffffffu;

// A row starts with what a pull gives: show, click, embed_w, and the vector.
constexpr u32 SCALARS = 3;

// The status word counts a step's new keys, unless this bit says that the step is refused.
constexpr u64 REFUSED = 1ull << 63;

// Marks a slot whose occurrences an earlier pull of the step has counted.
constexpr u32 REPEAT = 1u << 31;

// Marks the id of a slot whose occurrences add no shows or clicks.
constexpr u32 UNCOUNTED = 1u << 31;

// The flags of a row.
constexpr u32 EXISTS = 1;
constexpr u32 HAS_VECTOR = 2;
constexpr u32 IS_CHANGED = 4;

INLINE u64 thread_number() { return (u64)blockIdx.x * THREADS + threadIdx.x; }

// The cells that one pull takes from the pass. A cell is one slot of one record.
struct Cells {
    // The row of each key of the pass, and if not null, its weight.
    const u32* numbers;
    const float* weights;
    // Where each cell of the pass begins among those. Null if each has one key.
    const u64* starts;
    // Null for the records from `first_record` on, or for all slots.
    const u32* records;
    const u32* slots;
    u32 first_record;
    u32 record_count;
    u32 slot_count;
    u32 pass_slots;
    // Whether cells are numbered slot by slot, and not record by record.
    u32 is_by_slot;
    u32 count;
};

struct Cell {
    u64 begin;
    u64 end;
    // Within the batch.
    u32 record;
    // Within the pass, and with the REPEAT bit.
    u32 slot;
};

INLINE Cell cell_at(const Cells& cells, u32 number) {
    const u32 inner = cells.is_by_slot ? cells.record_count : cells.slot_count;
    const u32 major = number / inner, minor = number % inner;
    const u32 record = cells.is_by_slot ? minor : major;
    const u32 chosen = cells.is_by_slot ? major : minor;
    const u32 slot = cells.slots ? cells.slots[chosen] : chosen;
    const u64 in_pass = cells.records ? cells.records[record] : cells.first_record + record;
    const u64 cell = in_pass * cells.pass_slots + (slot & ~REPEAT);
    if (!cells.starts) return {cell, cell + 1, record, slot};
    return {cells.starts[cell], cells.starts[cell + 1], record, slot};
}

// What one occurrence of a key adds to a step.
struct alignas(16) Term {
    // At embed_w's column.
    const float* gradient;
    float factor;
    float show;
    float click;
    u32 slot;
    // Shows that the row does not count, though a rule that scales by shows does.
    float uncounted;
    // Whether it creates its key even without a click.
    u32 admits;
};

// The sum of `value` over the block's earlier threads; `total` gets the sum over all of them.
INLINE u32 block_scan(u32 value, u32& total) {
    __shared__ u32 warp_totals[WARPS];
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    u32 running = value;
    for (u32 distance = 1; distance < WARP; distance *= 2) {
        const u32 earlier = __shfl_up_sync(ALL_LANES, running, distance);
        if (lane >= distance) running += earlier;
    }
    if (lane == WARP - 1) warp_totals[warp] = running;
    __syncthreads();
    u32 before = running - value;
    total = 0;
    for (u32 other = 0; other < WARPS; ++other) {
        if (other < warp) before += warp_totals[other];
        total += warp_totals[other];
    }
    // So that a second scan may write the totals again.
    __syncthreads();
    return before;
}
