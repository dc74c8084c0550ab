// Brings a batch's dense slots together, moves the cursor, and carries rows from pass to pass.

struct DenseSource {
    const float* floats;
    const u64* ints;
    // Null for the records from `first_record` on.
    const u32* records;
    u64 first_record;
};

// One table's place under the cursor. `current` is what the kernels of a captured step read.
struct Track {
    Source first;
    Source current;
    // Between the grouped occurrences of one batch and those of the next.
    u64 stride;
};

// Steps through consecutive batches of one size. A Track for each table follows it.
struct Cursor {
    DenseSource first;
    // Batches since the first.
    u32 next;
    // Blocks that have read `next`.
    u32 arrivals;
};

struct GatherDense {
    DenseSource source;
    // If not null, the batch is the cursor's next, and becomes its current one.
    Cursor* cursor;
    float* floats;
    u64* ints;
    u32 records;
    u32 float_width;
    u32 int_width;
    u32 tables;
};

template <class T>
INLINE void advance(const T*& pointer, u64 distance) {
    if (pointer) pointer += distance;
}

// All threads call it. The last block to have read the cursor moves it on.
INLINE u32 take_next(Cursor* cursor) {
    __shared__ u32 next;
    if (threadIdx.x == 0) {
        next = *(volatile u32*)&cursor->next;
        __threadfence();
        if (atomicAdd(&cursor->arrivals, 1u) == gridDim.x - 1) {
            __threadfence();
            cursor->arrivals = 0;
            cursor->next = next + 1;
        }
    }
    __syncthreads();
    return next;
}

INLINE void move_track(Track& track, u32 batches, u32 records) {
    Source source = track.first;
    advance(source.records, (u64)batches * records);
    advance(source.grouped_rows, batches * track.stride);
    advance(source.grouped_order, batches * track.stride);
    advance(source.grouped_cells, batches * track.stride);
    advance(source.grouped_weights, batches * track.stride);
    source.first_record += batches * records;
    source.step += batches;
    track.current = source;
}

// One thread for each value.
KERNEL gather_dense(const GatherDense job) {
    DenseSource source = job.source;
    if (job.cursor) {
        const u32 batches = take_next(job.cursor);
        source = job.cursor->first;
        advance(source.records, (u64)batches * job.records);
        source.first_record += (u64)batches * job.records;
        Track* tracks = reinterpret_cast<Track*>(job.cursor + 1);
        if (thread_number() < job.tables) move_track(tracks[thread_number()], batches, job.records);
    }
    const u32 width = job.float_width + job.int_width;
    if (thread_number() >= (u64)job.records * width) return;
    const u64 record = thread_number() / width;
    const u32 column = thread_number() % width;
    const u64 in_pass = source.records ? source.records[record] : source.first_record + record;
    if (column < job.float_width) {
        job.floats[record * job.float_width + column] =
            source.floats[in_pass * job.float_width + column];
    } else {
        const u32 own = column - job.float_width;
        job.ints[record * job.int_width + own] = source.ints[in_pass * job.int_width + own];
    }
}

struct CarryRows {
    const float* from;
    float* to;
    // The number in `from` of each row of `to`.
    const u32* numbers;
    u32 count;
    u32 stride;
    // Where a row has its flags.
    u32 flags;
    u32 padding;
};

// One thread for each four words. The earlier pass writes its own changes back, so they are not
// marked.
KERNEL carry_rows(const CarryRows job) {
    const u32 quads = job.stride / 4;
    const u64 row = thread_number() / quads;
    if (row >= job.count) return;
    const u32 quad = thread_number() % quads;
    const u64 from = (u64)job.numbers[row] * quads + quad;
    float4 values = reinterpret_cast<const float4*>(job.from)[from];
    // A head begins at a whole quad, and its flags are the third word of its second.
    if (quad == job.flags / 4) values.z = __uint_as_float(__float_as_uint(values.z) & ~IS_CHANGED);
    reinterpret_cast<float4*>(job.to)[thread_number()] = values;
}
