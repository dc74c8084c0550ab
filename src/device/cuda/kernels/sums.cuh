// Adds up each row's run of sorted occurrences, in a fixed order.
//
// A hot row's run is cut, from its start, into pieces of 32 occurrences, and those into large
// pieces of 32 pieces. Each is summed by lanes of its own, beforehand. So a row's total depends on
// nothing but its own occurrences, and a run of up to 63 is added in just the order that the CPU
// uses.

constexpr u32 PIECE = 32;
constexpr u32 LARGE_PIECE = PIECE * PIECE;

// The columns that each lane adds up in one walk over a run.
constexpr u32 COLUMNS_PER_LANE = 4;

struct Scalars {
    double show;
    double click;
    float embed;
    u32 lowest_slot;
    float uncounted;
    u32 admits;
};

struct Runs {
    // Those of the step's first push.
    Cells cells;
    const u32* rows;
    const u32* order;
    // Null if the step is one pooled pull of all slots, whose occurrences have been grouped ahead.
    // Its terms are then made from `gradients` as they are needed.
    const Term* terms;
    Gradients gradients;
    // Whole pieces of one size do not overlap, so their starts over that size number them.
    Scalars* piece_scalars;
    float* piece_vectors;
    Verdict verdict;
    u32 count;
    u32 first_large_piece;
    // Of a vector.
    u32 width;
    // The threads that share a row or a piece: a power of two, up to 16.
    u32 lanes;
};

INLINE void locate(Runs& runs) {
    locate(runs.cells);
    if (runs.terms) return;
    runs.rows = runs.cells.source.grouped_rows;
    runs.order = runs.cells.source.grouped_order;
}

INLINE Term term_at(const Runs& runs, u32 position) {
    const u32 occurrence = runs.order[position];
    if (runs.terms) return runs.terms[occurrence];
    const Source& source = runs.cells.source;
    const u32 marked = source.grouped_cells ? source.grouped_cells[occurrence] : occurrence;
    const u32 cell = marked & ~ADMITS, slots = runs.cells.slot_count;
    Term term = term_of(runs.gradients, cell, cell / slots, source.slot_ids[cell % slots], false);
    if (source.grouped_weights) term.factor = source.grouped_weights[occurrence];
    term.admits = marked & ADMITS;
    return term;
}

// How many neighbours of `position`, up to `room` of them in the direction `sign`, have its row.
INLINE u32 run_beyond(const Runs& runs, u32 position, int sign, u32 room) {
    const u32 row = runs.rows[position];
    const auto is_same = [&](u64 steps) {
        return steps <= room && runs.rows[position + sign * (long long)steps] == row;
    };
    // Most runs are short, so the search widens before it narrows.
    u64 known = 0, stride = 1;
    for (; is_same(known + stride); stride *= 2) known += stride;
    while (stride /= 2) {
        if (is_same(known + stride)) known += stride;
    }
    return (u32)known;
}

INLINE u32 piece_number(const Runs& runs, u32 size, u32 start) {
    return size == PIECE ? start / PIECE : runs.first_large_piece + start / LARGE_PIECE;
}

// Some of a run, and the largest pieces of it that have been summed.
struct Stretch {
    u32 begin;
    u32 end;
    u32 summed;
};

template <class OnPiece, class OnTerm>
INLINE void walk(const Runs& runs, Stretch stretch, OnPiece on_piece, OnTerm on_term) {
    u32 position = stretch.begin;
    for (u32 size = stretch.summed; size > 1; size /= PIECE) {
#pragma unroll 4
        for (; stretch.end - position >= size; position += size) {
            on_piece(piece_number(runs, size, position));
        }
    }
#pragma unroll 2
    for (; position < stretch.end; ++position) on_term(term_at(runs, position));
}

INLINE Scalars sum_scalars(const Runs& runs, Stretch stretch) {
    Scalars sum = {0.0, 0.0, 0.0f, ~0u, 0.0f, 0};
    const auto add = [&](const Scalars& more) {
        const u32 slot = more.lowest_slot < sum.lowest_slot ? more.lowest_slot : sum.lowest_slot;
        sum = {sum.show + more.show,           sum.click + more.click,
               sum.embed + more.embed,         slot,
               sum.uncounted + more.uncounted, sum.admits | more.admits};
    };
    const auto on_term = [&](const Term& term) {
        add({term.show, term.click, term.factor * value_at(term.gradient, 0), term.slot,
             term.uncounted, term.admits});
    };
    walk(runs, stretch, [&](u32 piece) { add(runs.piece_scalars[piece]); }, on_term);
    return sum;
}

// Calls `use(index, sum)`, in rising order, for this lane's share of `count` columns of the vector.
template <class Use>
INLINE void sum_columns(const Runs& runs, Stretch stretch, u32 first, u32 count, Use use) {
    const u32 lanes = runs.lanes;
    for (u32 index = threadIdx.x % lanes; index < count; index += COLUMNS_PER_LANE * lanes) {
        float sums[COLUMNS_PER_LANE] = {};
        const auto add = [&](Values vector, float factor) {
#pragma unroll
            for (u32 n = 0; n < COLUMNS_PER_LANE; ++n) {
                const u32 column = index + n * lanes;
                if (column < count) sums[n] += factor * value_at(vector, first + column);
            }
        };
        const auto on_piece = [&](u32 piece) {
            add(Values{(u64)(runs.piece_vectors + (u64)piece * runs.width)}, 1.0f);
        };
        walk(runs, stretch, on_piece,
             [&](const Term& term) { add(skip(term.gradient, 1), term.factor); });
#pragma unroll
        for (u32 n = 0; n < COLUMNS_PER_LANE; ++n) {
            if (index + n * lanes < count) use(index + n * lanes, sums[n]);
        }
    }
}

struct SumPieces {
    Runs runs;
    u32 size;
    u32 padding;
};

// Each group of lanes takes a window of `size` positions. A piece that starts in it covers its
// last.
KERNEL sum_pieces(SumPieces job) {
    locate(job.runs);
    const Runs& runs = job.runs;
    const u64 window = thread_number() / runs.lanes;
    if (window >= runs.count / job.size) return;
    const u32 last = (u32)window * job.size + job.size - 1;
    if (runs.rows[last] == NO_ROW) return;
    const u32 begin = last - run_beyond(runs, last, -1, last) % job.size;
    if (runs.count - begin < job.size || runs.rows[begin + job.size - 1] != runs.rows[last]) return;

    const Stretch stretch = {begin, begin + job.size, job.size / PIECE};
    const u32 piece = piece_number(runs, job.size, begin);
    if (threadIdx.x % runs.lanes == 0) runs.piece_scalars[piece] = sum_scalars(runs, stretch);
    float* vector = runs.piece_vectors + (u64)piece * runs.width;
    sum_columns(runs, stretch, 0, runs.width, [&](u32 index, float sum) { vector[index] = sum; });
}

INLINE u32 without_lowest(u32 bits, u32 count) {
    for (; count > 0 && bits; --count) bits &= bits - 1;
    return bits;
}

// A warp takes the runs that start among 32 positions, and divides them among its groups of lanes.
template <class OnRun>
INLINE void for_runs(const Runs& runs, OnRun on_run) {
    const u32 lane = threadIdx.x % WARP;
    const u64 position = thread_number();
    const u32 first = (u32)position - lane;
    const bool is_start =
        position < runs.count && (position == 0 || runs.rows[position - 1] != runs.rows[position]);
    u32 starts = without_lowest(__ballot_sync(ALL_LANES, is_start), lane / runs.lanes);
    for (; starts; starts = without_lowest(starts, WARP / runs.lanes)) {
        const u32 begin = first + __ffs(starts) - 1, later = without_lowest(starts, 1);
        if (runs.rows[begin] == NO_ROW) break;
        const u32 end = later ? first + __ffs(later) - 1
                              : begin + 1 + run_beyond(runs, begin, 1, runs.count - 1 - begin);
        on_run(Stretch{begin, end, LARGE_PIECE});
    }
}

// Writes each key's sum for the rank that owns it, as `SumFormat` in device/mod.rs lays it out.
struct WriteSums {
    Runs runs;
    float* sums;
    u64 fault;
    u32 header;
    float scale;
    float limit;
    u32 padding;
};

KERNEL write_sums(WriteSums job) {
    locate(job.runs);
    const Runs& runs = job.runs;
    for_runs(runs, [&](Stretch run) {
        float* header = job.sums + (u64)runs.rows[run.begin] * (job.header + 1 + runs.width);
        const auto write = [&](u32 column, float sum) {
            header[job.header + column] = sum * job.scale;
            if (!(fabsf(sum * job.scale) <= job.limit)) refuse(runs.verdict, job.fault);
        };
        sum_columns(runs, run, 0, runs.width, [&](u32 index, float sum) { write(1 + index, sum); });
        if (threadIdx.x % runs.lanes > 0) return;
        const Scalars sum = sum_scalars(runs, run);
        header[0] = __uint_as_float(sum.lowest_slot);
        header[1] = (float)sum.show;
        header[2] = (float)sum.click;
        if (job.header > SHORT_HEADER) {
            header[3] = sum.uncounted;
            header[4] = sum.admits ? 1.0f : 0.0f;
        }
        write(0, sum.embed);
    });
}
