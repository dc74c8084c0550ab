// Lists occurrences of keys, and checks what a push brings for them.

struct CountKeys {
    Cells cells;
    u32* lengths;
    // It may exceed the cells, and the lengths beyond them are 0.
    u64 count;
};

KERNEL count_keys(CountKeys job) {
    locate(job.cells);
    if (thread_number() >= job.count) return;
    const bool is_cell = thread_number() < job.cells.count;
    const Cell cell = is_cell ? cell_at(job.cells, (u32)thread_number()) : Cell{};
    job.lengths[thread_number()] = (u32)(cell.end - cell.begin);
}

// The last of these cells that begins at or before the occurrence. Empty cells begin there too, but
// come earlier. `firsts` has each cell's first occurrence, or is null if each has one.
INLINE u32 cell_of(const u32* firsts, u32 begin, u32 end, u32 occurrence) {
    if (!firsts) return occurrence;
    while (end - begin > 1) {
        const u32 middle = begin + (end - begin) / 2;
        if (firsts[middle] <= occurrence) begin = middle;
        else end = middle;
    }
    return begin;
}

INLINE u32 first_of(const u32* firsts, u32 cell) { return firsts ? firsts[cell] : cell; }

// What a push brings.
struct Gradients {
    // At embed_w's column of the first row.
    Values values;
    // For each record. Null means one show, or no click.
    const float* shows;
    const float* clicks;
    u32 columns;
    // The values after each record's that are not the pull's.
    u32 gap;
};

// `id` is its slot's, with the UNCOUNTED bit.
INLINE Term term_of(const Gradients& gradients, u32 row, u32 record, u32 id, bool is_repeat) {
    const bool is_counted = !(id & UNCOUNTED);
    const float show = is_repeat ? 0.0f : gradients.shows ? gradients.shows[record] : 1.0f;
    return {
        skip(gradients.values, (u64)row * gradients.columns + (u64)record * gradients.gap),
        1.0f,
        is_counted ? show : 0.0f,
        is_repeat || !is_counted || !gradients.clicks ? 0.0f : gradients.clicks[record],
        id & ~UNCOUNTED,
        is_counted ? 0.0f : show,
        false,
    };
}

// The words before the gradient in another rank's sum, if it has no uncounted shows and no
// admission.
constexpr u32 SHORT_HEADER = 3;
constexpr u32 NO_SLOT = 0xffffffffu;

INLINE Term term_of_sum(Values gradient, u32 words) {
    const float* header = as_floats(gradient) - words;
    const bool is_long = words > SHORT_HEADER;
    const float uncounted = is_long ? header[3] : 0.0f;
    const u32 admits = is_long && header[4] != 0.0f;
    return {gradient, 1.0f, header[1], header[2], __float_as_uint(header[0]), uncounted, admits};
}

struct ListKeys {
    Cells cells;
    // One more than there are cells.
    const u32* firsts;
    u32* rows;
    // Null if only the rows are wanted, and then so is all that follows.
    Term* terms;
    // They have a row for each occurrence if `cells.is_by_slot`.
    Gradients gradients;
    // For each cell, record by record, whether it counts. Null if all do.
    const unsigned char* to_count;
    // For each occurrence. Null if the source has them, or there is no admission.
    const unsigned char* admits;
    // If not 0, each record is one key's sum from another rank, with a header of this many words.
    u32 header;
    // The list is padded to this length.
    u32 count;
};

// One thread for each occurrence, so that a long bag costs no more than many short ones.
KERNEL list_keys(ListKeys job) {
    locate(job.cells);
    if (thread_number() >= job.count) return;
    const u32 occurrence = (u32)thread_number();
    job.rows[occurrence] = NO_ROW;
    if (occurrence >= first_of(job.firsts, job.cells.count)) return;
    const u32 number = cell_of(job.firsts, 0, job.cells.count, occurrence);
    const Cell cell = cell_at(job.cells, number);
    const u64 key = cell.begin + (occurrence - first_of(job.firsts, number));
    const Source& source = job.cells.source;
    if (job.header) {
        const Values gradient = skip(job.gradients.values, (u64)number * job.gradients.columns);
        job.terms[occurrence] = term_of_sum(gradient, job.header);
        // The batch may have the key only in slots that were not pushed.
        if (job.terms[occurrence].slot == NO_SLOT) return;
    } else if (job.terms) {
        const u32 records = job.cells.record_count;
        const u32 by_record =
            job.cells.is_by_slot ? cell.record * job.cells.slot_count + number / records : number;
        const bool is_repeat = (cell.slot & REPEAT) || (job.to_count && !job.to_count[by_record]);
        Term term = term_of(job.gradients, job.cells.is_by_slot ? occurrence : number, cell.record,
                            source.slot_ids[cell.slot & ~REPEAT], is_repeat);
        if (source.weights) term.factor = source.weights[key];
        term.admits = job.admits ? job.admits[occurrence] : source.admits && source.admits[key];
        job.terms[occurrence] = term;
    }
    job.rows[occurrence] = source.numbers[key];
}

// Lists the occurrences in all slots of consecutive batches, each padded to `capacity`.
struct ListBatches {
    // Of all those batches together.
    Cells cells;
    const u32* firsts;
    // Where each batch begins among the cells, and the last one ends.
    const u32* bounds;
    u32* rows;
    // As `Source` has them.
    u32* grouped_cells;
    float* grouped_weights;
    u32 capacity;
    u32 count;
};

KERNEL list_batches(const ListBatches job) {
    if (thread_number() >= job.count) return;
    const u32 place = (u32)thread_number(), batch = place / job.capacity;
    const u32 begin = job.bounds[batch], end = job.bounds[batch + 1];
    const u32 occurrence = first_of(job.firsts, begin) + place % job.capacity;
    job.rows[place] = NO_ROW;
    if (occurrence >= first_of(job.firsts, end)) return;
    const u32 number = cell_of(job.firsts, begin, end, occurrence);
    const u64 key = cell_at(job.cells, number).begin + (occurrence - first_of(job.firsts, number));
    const Source& source = job.cells.source;
    job.rows[place] = source.numbers[key];
    const u32 mark = source.admits && source.admits[key] ? ADMITS : 0;
    if (job.grouped_cells) job.grouped_cells[place] = (number - begin) | mark;
    if (job.grouped_weights) job.grouped_weights[place] = source.weights[key];
}

constexpr u32 CHECKS_PER_THREAD = 8;

struct CheckPush {
    Cells cells;
    // Here `values` is at the first column.
    Gradients gradients;
    Verdict verdict;
    u64 count;
    // A fault is this, plus the position of its value.
    u64 first_fault;
    u64 fault_of_counts;
    // Leading columns that are counts, and may hold anything.
    u32 ignored;
    float limit;
    float most_shows;
    u32 padding;
};

// It needs a thread for each record too.
KERNEL check_push(CheckPush job) {
    locate(job.cells);
    const Gradients& gradients = job.gradients;
    if (thread_number() < job.cells.record_count) {
        const float show = gradients.shows ? gradients.shows[thread_number()] : 1.0f;
        const float click = gradients.clicks ? gradients.clicks[thread_number()] : 0.0f;
        if (!(0.0f <= click && click <= show && show <= job.most_shows)) {
            refuse(job.verdict, job.fault_of_counts);
        }
    }
    const u64 first = (u64)blockIdx.x * CHECKS_PER_THREAD * THREADS + threadIdx.x;
    const u32 record_width = job.cells.slot_count * gradients.columns;
    float values[CHECKS_PER_THREAD];
#pragma unroll
    for (u32 n = 0; n < CHECKS_PER_THREAD; ++n) {
        const u64 position = first + n * THREADS;
        const u64 gaps = gradients.gap ? position / record_width * gradients.gap : 0;
        values[n] = position < job.count ? value_at(gradients.values, position + gaps) : 0.0f;
    }
#pragma unroll
    for (u32 n = 0; n < CHECKS_PER_THREAD; ++n) {
        const u64 position = first + n * THREADS;
        // Written so that a NaN fails.
        bool is_fit = fabsf(values[n]) <= job.limit;
        if (job.cells.source.weights && position < job.count) {
            const Cell cell = cell_at(job.cells, (u32)(position / gradients.columns));
            is_fit = true;
#pragma unroll 1
            for (u64 key = cell.begin; key < cell.end; ++key) {
                is_fit &= fabsf(job.cells.source.weights[key] * values[n]) <= job.limit;
            }
        }
        if (!is_fit && position % gradients.columns >= job.ignored) {
            refuse(job.verdict, job.first_fault + position);
        }
    }
}
