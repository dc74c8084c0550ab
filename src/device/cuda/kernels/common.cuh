// What all kernels share. Each struct that the host fills has its twin in params.rs.

typedef unsigned int u32;
typedef unsigned long long u64;

// Room for three blocks at a time leaves a thread 80 registers, which is enough not to spill.
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, 3) void
// Two blocks leave it 128.
#define WIDE_KERNEL extern "C" __global__ __launch_bounds__(THREADS, 2) void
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

// In place of a row: an occurrence that only pads a list. It sorts after all others.
constexpr u32 NO_ROW = 0xffffffffu;

// Marks the cell of an occurrence that creates its key even without a click.
constexpr u32 ADMITS = 1u << 31;

// Where a batch's keys and rows are: all that differs between two steps of a captured graph.
struct Source {
    float* rows;
    // The row of each key of the pass, and if not null, its weight and whether it admits its key.
    const u32* numbers;
    const float* weights;
    const unsigned char* admits;
    // Where each cell of the pass begins among those. Null if each has one key.
    const u64* starts;
    const u32* slot_ids;
    // Null for the records from `first_record` on.
    const u32* records;
    // The batch's occurrences, if they have been grouped ahead: their rows in sorted order, and the
    // occurrence that each of those is.
    const u32* grouped_rows;
    const u32* grouped_order;
    // By occurrence. Null if it is its own cell and does not admit, or weighs 1.
    const u32* grouped_cells;
    const float* grouped_weights;
    // The steps that the table has taken.
    u64 step;
    u32 first_record;
    u32 pass_slots;
};

// The cells that one pull takes from the pass. A cell is one slot of one record.
struct Cells {
    Source source;
    // If not null, it replaces `source`.
    const Source* at_cursor;
    // Null for all slots.
    const u32* slots;
    u32 record_count;
    u32 slot_count;
    // Whether cells are numbered slot by slot, and not record by record.
    u32 is_by_slot;
    u32 count;
    u32 is_weighted;
    u32 padding;
};

// A kernel calls this before it uses its cells.
INLINE void locate(Cells& cells) {
    if (cells.at_cursor) cells.source = *cells.at_cursor;
    if (!cells.is_weighted) cells.source.weights = nullptr;
}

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
    const Source& source = cells.source;
    const u64 in_pass = source.records ? source.records[record] : source.first_record + record;
    const u64 cell = in_pass * source.pass_slots + (slot & ~REPEAT);
    if (!source.starts) return {cell, cell + 1, record, slot};
    return {source.starts[cell], source.starts[cell + 1], record, slot};
}

// Why a step is refused. Without a gate, the earliest fault has the largest complement in the
// status word, and every complement has the REFUSED bit. A gate is 0 or 1, and once it is 1 it
// stays so.
struct Verdict {
    u64* status;
    float* gate;
};

INLINE void refuse(const Verdict& verdict, u64 fault) {
    if (verdict.gate) *verdict.gate = 1.0f;
    else atomicMax(verdict.status, ~fault);
}

INLINE bool is_refused(const Verdict& verdict) {
    return verdict.gate ? *verdict.gate != 0.0f : (*verdict.status & REFUSED) != 0;
}

// Marks the address of bfloat16s, which is even.
constexpr u64 BFLOAT16 = 1;

// An array of floats or of bfloat16s: what a pull writes, or a push reads.
struct Values {
    u64 address;
};

INLINE bool is_bfloat16(Values values) { return values.address & BFLOAT16; }

INLINE unsigned short* as_bfloat16(Values values) {
    return reinterpret_cast<unsigned short*>(values.address - BFLOAT16);
}

INLINE float* as_floats(Values values) { return reinterpret_cast<float*>(values.address); }

INLINE Values skip(Values values, u64 count) {
    return {values.address + count * (is_bfloat16(values) ? 2 : 4)};
}

INLINE float value_at(Values values, u64 index) {
    if (!is_bfloat16(values)) return as_floats(values)[index];
    return __uint_as_float((u32)as_bfloat16(values)[index] << 16);
}

// With the bits of simd/bfloat16.rs.
INLINE unsigned short round_to_bfloat16(float value) {
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// What one occurrence of a key adds to a step.
struct alignas(16) Term {
    // At embed_w's column.
    Values gradient;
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

// The sum over the block's threads, in a fixed order. Only thread 0 gets it.
INLINE double block_sum(double value) {
    __shared__ double sums[THREADS];
    sums[threadIdx.x] = value;
    for (u32 half = THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
    }
    // So that a second sum may write them again.
    __syncthreads();
    return sums[threadIdx.x];
}

// Adds the upper half of the lanes onto the lower, as the CPU's sixteen lanes do.
INLINE float sum_lanes(float value, u32 mask, u32 lanes) {
    for (u32 half = lanes / 2; half > 0; half /= 2) value += __shfl_xor_sync(mask, value, half);
    return value;
}

// The lanes of this thread's group, where a warp is divided into groups of that many.
INLINE u32 group_mask(u32 lanes) {
    return ((1u << lanes) - 1) << (threadIdx.x % WARP - threadIdx.x % lanes);
}
