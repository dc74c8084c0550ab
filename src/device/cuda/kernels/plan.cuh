// Lists a pull's occurrences of keys, and checks what a push brings for them.

struct CountKeys {
    Cells cells;
    u32* lengths;
};

KERNEL count_keys(const CountKeys job) {
    if (thread_number() >= job.cells.count) return;
    const Cell cell = cell_at(job.cells, (u32)thread_number());
    job.lengths[thread_number()] = (u32)(cell.end - cell.begin);
}

struct ListKeys {
    Cells cells;
    // Each cell's first occurrence. Null if each has one.
    const u32* firsts;
    u32* rows;
    // Null if only the rows are wanted, and then so is all that follows.
    Term* terms;
    // At embed_w's column of the first row. It has a row for each occurrence if `cells.is_by_slot`.
    const float* gradient;
    // For each record. Null means one show, or no click.
    const float* shows;
    const float* clicks;
    const u32* slot_ids;
    // For each record, what stands in for those, and its uncounted shows. They may be null.
    const u32* record_slots;
    const float* record_uncounted;
    // For each cell, record by record, whether it counts. Null if all do.
    const unsigned char* to_count;
    // For each occurrence. Null in a step without admission.
    const unsigned char* admits;
    u32 columns;
    u32 count;
};

// One thread for each occurrence, so that a long bag costs no more than many short ones.
KERNEL list_keys(const ListKeys job) {
    if (thread_number() >= job.count) return;
    const u32 occurrence = (u32)thread_number();
    u32 number = occurrence, within = 0;
    if (job.firsts) {
        // The last cell that begins at or before it. Empty cells begin there too, but come earlier.
        number = 0;
        for (u32 after = job.cells.count; after - number > 1;) {
            const u32 middle = number + (after - number) / 2;
            if (job.firsts[middle] <= occurrence) number = middle;
            else after = middle;
        }
        within = occurrence - job.firsts[number];
    }
    const Cell cell = cell_at(job.cells, number);
    const u64 key = cell.begin + within;
    job.rows[occurrence] = job.cells.numbers[key];
    if (!job.terms) return;
    const u32 records = job.cells.record_count;
    const u32 by_record =
        job.cells.is_by_slot ? cell.record * job.cells.slot_count + number / records : number;
    const bool is_repeat = (cell.slot & REPEAT) || (job.to_count && !job.to_count[by_record]);
    const u32 id = job.slot_ids[cell.slot & ~REPEAT];
    const bool is_counted = !(id & UNCOUNTED);
    const float show = is_repeat ? 0.0f : job.shows ? job.shows[cell.record] : 1.0f;
    const float uncounted = is_counted ? 0.0f : show;
    job.terms[occurrence] = {
        job.gradient + (u64)(job.cells.is_by_slot ? occurrence : number) * job.columns,
        job.cells.weights ? job.cells.weights[key] : 1.0f,
        is_counted ? show : 0.0f,
        is_repeat || !is_counted || !job.clicks ? 0.0f : job.clicks[cell.record],
        job.record_slots ? job.record_slots[cell.record] : id & ~UNCOUNTED,
        job.record_uncounted ? job.record_uncounted[cell.record] : uncounted,
        job.admits && job.admits[occurrence],
    };
}

// The earliest fault of a step has the largest complement. Every complement has the REFUSED bit.
INLINE void refuse(u64* status, u64 fault) { atomicMax(status, ~fault); }

constexpr u32 CHECKS_PER_THREAD = 8;

struct CheckGradient {
    Cells cells;
    const float* gradient;
    u64* status;
    u64 count;
    // A fault is this, plus the position of its value.
    u64 first_fault;
    u32 columns;
    // Leading columns that are counts, and may hold anything.
    u32 ignored;
    float limit;
    u32 padding;
};

KERNEL check_gradient(const CheckGradient job) {
    const u64 first = (u64)blockIdx.x * CHECKS_PER_THREAD * THREADS + threadIdx.x;
    float values[CHECKS_PER_THREAD];
#pragma unroll
    for (u32 n = 0; n < CHECKS_PER_THREAD; ++n) {
        values[n] = first + n * THREADS < job.count ? job.gradient[first + n * THREADS] : 0.0f;
    }
#pragma unroll
    for (u32 n = 0; n < CHECKS_PER_THREAD; ++n) {
        const u64 position = first + n * THREADS;
        // Written so that a NaN fails.
        bool is_fit = fabsf(values[n]) <= job.limit;
        if (job.cells.weights && position < job.count) {
            const Cell cell = cell_at(job.cells, (u32)(position / job.columns));
            is_fit = true;
            for (u64 key = cell.begin; key < cell.end; ++key) {
                is_fit &= fabsf(job.cells.weights[key] * values[n]) <= job.limit;
            }
        }
        if (!is_fit && position % job.columns >= job.ignored) {
            refuse(job.status, job.first_fault + position);
        }
    }
}

struct CheckCounts {
    const float* shows;
    const float* clicks;
    u64* status;
    u64 fault;
    u32 count;
    float most_shows;
};

KERNEL check_counts(const CheckCounts job) {
    if (thread_number() >= job.count) return;
    const float show = job.shows ? job.shows[thread_number()] : 1.0f;
    const float click = job.clicks ? job.clicks[thread_number()] : 0.0f;
    if (!(0.0f <= click && click <= show && show <= job.most_shows)) refuse(job.status, job.fault);
}
