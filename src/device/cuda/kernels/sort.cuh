// Prefix sums, and a stable radix sort of a step's occurrences by row. Being stable, it leaves each
// row's occurrences in input order, which is the order in which they are added up.
//
// Several batches are sorted at once, each within its own segment of whole tiles.

constexpr u32 SCANNED_PER_THREAD = 16;
constexpr u32 SCAN_TILE = SCANNED_PER_THREAD * THREADS;

struct Scan {
    u32* values;
    // One for each tile. A single tile needs none.
    u32* totals;
    u64 count;
};

KERNEL total_tiles(const Scan scan) {
    const u64 first = (u64)blockIdx.x * SCAN_TILE;
    u32 sum = 0, total;
    for (u32 n = threadIdx.x; n < SCAN_TILE && first + n < scan.count; n += THREADS) {
        sum += scan.values[first + n];
    }
    block_scan(sum, total);
    if (threadIdx.x == 0) scan.totals[blockIdx.x] = total;
}

// Replaces each value by the sum of those before it.
KERNEL scan_tiles(const Scan scan) {
    u32 earlier_tiles = 0, total;
    if (blockIdx.x > 0) {
        u32 sum = 0;
        for (u32 tile = threadIdx.x; tile < blockIdx.x; tile += THREADS) sum += scan.totals[tile];
        block_scan(sum, earlier_tiles);
    }
    const u64 first = thread_number() * SCANNED_PER_THREAD;
    u32 values[SCANNED_PER_THREAD], sum = 0;
#pragma unroll
    for (u32 n = 0; n < SCANNED_PER_THREAD; ++n) {
        values[n] = first + n < scan.count ? scan.values[first + n] : 0;
        sum += values[n];
    }
    u32 running = earlier_tiles + block_scan(sum, total);
#pragma unroll
    for (u32 n = 0; n < SCANNED_PER_THREAD; ++n) {
        if (first + n < scan.count) scan.values[first + n] = running;
        running += values[n];
    }
}

// One thread looks after each digit.
constexpr u32 DIGITS = THREADS;
constexpr u32 SORTED_PER_THREAD = 8;
constexpr u32 SORT_TILE = SORTED_PER_THREAD * THREADS;

// One round of the sort, on the digit at `shift`.
struct Sort {
    const u32* rows;
    // Each one's occurrence. Null in the first round, where that is its place in its segment.
    const u32* order;
    u32* sorted_rows;
    u32* sorted_order;
    // [segment][digit][tile]: first a count, and after a scan, where those go.
    u32* places;
    u32 count;
    u32 shift;
    u32 segment_tiles;
    u32 padding;
};

// Of this block's tile and this thread's digit.
INLINE u32& place_of_digit(const Sort& sort) {
    const u32 segment = blockIdx.x / sort.segment_tiles, tile = blockIdx.x % sort.segment_tiles;
    return sort.places[((u64)segment * DIGITS + threadIdx.x) * sort.segment_tiles + tile];
}

KERNEL count_digits(const Sort sort) {
    __shared__ u32 counts[DIGITS];
    counts[threadIdx.x] = 0;
    __syncthreads();
    const u64 first = (u64)blockIdx.x * SORT_TILE;
    for (u32 n = threadIdx.x; n < SORT_TILE && first + n < sort.count; n += THREADS) {
        atomicAdd(&counts[(sort.rows[first + n] >> sort.shift) % DIGITS], 1u);
    }
    __syncthreads();
    place_of_digit(sort) = counts[threadIdx.x];
}

KERNEL place_digits(const Sort sort) {
    // First how many of each digit each warp has, and then where the first of them goes.
    __shared__ u32 places[WARPS][DIGITS];
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    for (u32 other = 0; other < WARPS; ++other) places[other][threadIdx.x] = 0;
    __syncthreads();

    // A warp takes one stretch of the tile, 32 at a time, and ranks each among its own digit.
    const u64 first = (u64)blockIdx.x * SORT_TILE + warp * SORTED_PER_THREAD * WARP;
    u32 rows[SORTED_PER_THREAD], ranks[SORTED_PER_THREAD];
#pragma unroll
    for (u32 n = 0; n < SORTED_PER_THREAD; ++n) {
        const u64 position = first + n * WARP + lane;
        rows[n] = position < sort.count ? sort.rows[position] : 0;
    }
#pragma unroll
    for (u32 n = 0; n < SORTED_PER_THREAD; ++n) {
        if (first + n * WARP >= sort.count) break;
        const bool is_real = first + n * WARP + lane < sort.count;
        const u32 digit = (rows[n] >> sort.shift) % DIGITS;
        const u32 peers = __match_any_sync(ALL_LANES, is_real ? digit : DIGITS);
        const u32 earlier_peers = __popc(peers & ((1u << lane) - 1));
        ranks[n] = places[warp][digit] + earlier_peers;
        __syncwarp(ALL_LANES);
        if (is_real && earlier_peers == 0) places[warp][digit] = ranks[n] + __popc(peers);
        __syncwarp(ALL_LANES);
    }
    __syncthreads();

    u32 place = place_of_digit(sort);
    for (u32 other = 0; other < WARPS; ++other) {
        const u32 count = places[other][threadIdx.x];
        places[other][threadIdx.x] = place;
        place += count;
    }
    __syncthreads();

#pragma unroll
    for (u32 n = 0; n < SORTED_PER_THREAD; ++n) {
        const u64 position = first + n * WARP + lane;
        if (position >= sort.count) break;
        const u32 target = places[warp][(rows[n] >> sort.shift) % DIGITS] + ranks[n];
        sort.sorted_rows[target] = rows[n];
        const u64 segment = (u64)(blockIdx.x - blockIdx.x % sort.segment_tiles) * SORT_TILE;
        sort.sorted_order[target] = sort.order ? sort.order[position] : (u32)(position - segment);
    }
}
