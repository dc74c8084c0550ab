// The pull: one row of output for each cell, the sum of its keys' rows times their weights.
//
// The work is cut into quads, four neighbouring columns of one cell, so any width fills every lane
// and every load is 16 bytes. Rows of the output are not aligned, so a block collects its stretch
// of them in shared memory, and then writes it in one piece.

constexpr u32 QUADS_PER_THREAD = 4;
constexpr u32 QUADS_PER_BLOCK = QUADS_PER_THREAD * THREADS;

struct Pull {
    Cells cells;
    Values out;
    u32 stride;
    // The output has columns `skipped` to `width` of a row, which lie in its first `quads` quads.
    u32 skipped;
    u32 width;
    u32 quads;
    // If not 0, where a row has its flags. A row without HAS_VECTOR then hides its initial vector.
    u32 flags;
    // The values of `out` to leave alone after each record's. Only bfloat16s have any.
    u32 gap;
};

INLINE float4 load_quad(const Pull& pull, u32 row, u32 quad) {
    const float* start = pull.cells.source.rows + (u64)row * pull.stride;
    const float4 values = reinterpret_cast<const float4*>(start)[quad];
    if (!pull.flags || reinterpret_cast<const u32*>(start)[pull.flags] & HAS_VECTOR) return values;
    return quad == 0 ? float4{values.x, values.y, values.z, 0.0f} : float4{};
}

INLINE void add_quad(float4& sum, const Pull& pull, u64 key, float4 quad) {
    const float factor = pull.cells.source.weights ? pull.cells.source.weights[key] : 1.0f;
    sum.x += factor * quad.x;
    sum.y += factor * quad.y;
    sum.z += factor * quad.z;
    sum.w += factor * quad.w;
}

// Where a quad's first column that is not skipped lies in the output. Both count from one cell.
INLINE u32 place_of(const Pull& pull, u32 quad) {
    const u32 column = 4 * (quad % pull.quads);
    const u32 within = column > pull.skipped ? column - pull.skipped : 0;
    return quad / pull.quads * (pull.width - pull.skipped) + within;
}

KERNEL pull(Pull pull) {
    locate(pull.cells);
    __shared__ float staged[4 * QUADS_PER_BLOCK];
    const u64 first = (u64)blockIdx.x * QUADS_PER_BLOCK;
    const u64 left = (u64)pull.cells.count * pull.quads - first;
    const u32 first_cell = (u32)(first / pull.quads), begin = (u32)(first % pull.quads);
    const u32 end = begin + (left < QUADS_PER_BLOCK ? (u32)left : QUADS_PER_BLOCK);

    // Each stage is a loop of its own, so that a thread has four loads in flight.
    Cell cells[QUADS_PER_THREAD];
    u32 rows[QUADS_PER_THREAD];
    float4 firsts[QUADS_PER_THREAD];
#pragma unroll
    for (u32 n = 0; n < QUADS_PER_THREAD; ++n) {
        const u32 quad = begin + n * THREADS + threadIdx.x;
        cells[n] = quad < end ? cell_at(pull.cells, first_cell + quad / pull.quads) : Cell{};
        rows[n] = cells[n].begin < cells[n].end ? pull.cells.source.numbers[cells[n].begin] : 0;
    }
#pragma unroll
    for (u32 n = 0; n < QUADS_PER_THREAD; ++n) {
        const u32 quad = (begin + n * THREADS + threadIdx.x) % pull.quads;
        firsts[n] = cells[n].begin < cells[n].end ? load_quad(pull, rows[n], quad) : float4{};
    }
    const u32 origin = place_of(pull, begin);
#pragma unroll
    for (u32 n = 0; n < QUADS_PER_THREAD; ++n) {
        const u32 quad = begin + n * THREADS + threadIdx.x, within = quad % pull.quads;
        if (quad >= end) break;
        float4 sum = {};
        if (cells[n].begin < cells[n].end) add_quad(sum, pull, cells[n].begin, firsts[n]);
#pragma unroll 4
        for (u64 key = cells[n].begin + 1; key < cells[n].end; ++key) {
            add_quad(sum, pull, key, load_quad(pull, pull.cells.source.numbers[key], within));
        }
        const float values[4] = {sum.x, sum.y, sum.z, sum.w};
        u32 place = place_of(pull, quad) - origin;
#pragma unroll
        for (u32 k = 0; k < 4; ++k) {
            const u32 column = 4 * within + k;
            if (column >= pull.skipped && column < pull.width) staged[place++] = values[k];
        }
    }
    __syncthreads();
    const u32 columns = pull.width - pull.skipped, count = place_of(pull, end) - origin;
    if (is_bfloat16(pull.out)) {
        const u32 slots = pull.cells.slot_count, record_width = slots * columns;
        const u32 start = first_cell % slots * columns + origin;
        unsigned short* out =
            as_bfloat16(pull.out) + (u64)(first_cell / slots) * (record_width + pull.gap);
        for (u32 place = threadIdx.x; place < count; place += THREADS) {
            const u64 gaps = (u64)((start + place) / record_width) * pull.gap;
            out[start + place + gaps] = round_to_bfloat16(staged[place]);
        }
        return;
    }
    float* out = as_floats(pull.out) + (u64)first_cell * columns + origin;
    for (u32 place = threadIdx.x; place < count; place += THREADS) out[place] = staged[place];
}
