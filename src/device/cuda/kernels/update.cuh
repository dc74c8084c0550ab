// The push: a few lanes finish each run's sums and update its row, as the CPU does.

// The fields of a row that a pull does not read.
struct alignas(16) Head {
    double show;
    double click;
    float delta_score;
    u32 slot;
    u32 flags;
    u32 seed;
};

struct Update {
    Runs runs;
    double nonclk_coeff;
    double clk_coeff;
    Rule embed_rule;
    Rule vector_rule;
    Part embed;
    Part embedx;
    Part expand;
    u32 stride;
    // The offset of a row's Head.
    u32 head;
    float threshold;
    float initial_range;
    float scale;
    u32 counts;
    u32 learns;
    u32 is_half;
    // A row without HAS_VECTOR has its initial vector already, which learns from the first step.
    u32 is_eager;
    // An absent key needs a click, or a term that admits it.
    u32 has_admission;
};

INLINE u64 mix(u64 value) {
    value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9ull;
    value = (value ^ (value >> 27)) * 0x94d049bb133111ebull;
    return value ^ (value >> 31);
}

INLINE u64 draw(u64 seed, u64 index) { return mix(seed + (index + 1) * 0x9e3779b97f4a7c15ull); }

INLINE float initial_weight(u32 seed, u32 index, float range) {
    return (float)(int)(draw(mix(seed), index) >> 40) / (float)(1 << 23) * range - range;
}

INLINE float score(const Update& job, double show, double click) {
    return (float)(job.nonclk_coeff * (show - click) + job.clk_coeff * click);
}

// What a rule that scales by shows divides by.
INLINE float all_shows(const Scalars& sum) { return (float)(sum.show + sum.uncounted); }

INLINE void update_scalars(const Update& job, float* row, Head& head, const Scalars& sum) {
    float* shared = row + job.embed.shared;
    if (!(head.flags & EXISTS)) initialize(job.embed_rule, shared);
    if (job.learns) {
        Step step = begin_step(job.embed_rule, shared, job.scale, all_shows(sum));
        if (job.embed_rule.kind == ROW_WISE_ADAGRAD) {
            const float gradient = sum.embed * step.factor;
            step.rate = row_wise_rate(job.embed_rule, shared, gradient * gradient, 1);
        }
        row[job.embed.weights] = step_weight(job.embed_rule, step, row, job.embed, 0, sum.embed);
        end_step(job.embed_rule, step, shared, 1);
    }
    row[0] = (float)head.show;
    row[1] = (float)head.click;
    head.slot = sum.lowest_slot;
    head.flags |= EXISTS | IS_CHANGED;
    *reinterpret_cast<Head*>(row + job.head) = head;
}

INLINE void update_part(const Update& job, float* row, Part part, Stretch run, float shows,
                        u32 noise, u32 mask) {
    if (part.count == 0 || !job.learns) return;
    const Rule& rule = job.vector_rule;
    const u32 lanes = job.runs.lanes;
    Step step = begin_step(rule, row + part.shared, job.scale, shows);
    const u32 first = part.weights - SCALARS;
    if (rule.kind == ROW_WISE_ADAGRAD) {
        float squares = 0.0f;
        sum_columns(job.runs, run, first, part.count, [&](u32, float sum) {
            const float gradient = sum * step.factor;
            squares += gradient * gradient;
        });
        squares = sum_lanes(squares, mask, lanes);
        step.rate = row_wise_rate(rule, row + part.shared, squares, part.count);
    }
    sum_columns(job.runs, run, first, part.count, [&](u32 index, float sum) {
        const float value = step_weight(rule, step, row, part, index, sum);
        const u32 own_noise = noise + NOISE_STEP * (first + index);
        row[part.weights + index] = job.is_half ? round_stochastically(value, own_noise) : value;
    });
    if (rule.kind == SHARED_ADAM) step.sum = sum_lanes(step.sum, mask, lanes);
    if (rule.kind == SHARED_ADAM || keeps_squares(rule)) {
        step.squares = sum_lanes(step.squares, mask, lanes);
    }
    // Every lane has read the shared state before one of them writes it.
    __syncwarp(mask);
    if (threadIdx.x % lanes == 0) end_step(rule, step, row + part.shared, part.count);
}

// Returns whether the key is new.
INLINE bool update_row(const Update& job, Stretch run) {
    const Runs& runs = job.runs;
    const u32 lane = threadIdx.x % runs.lanes;
    const u32 mask = group_mask(runs.lanes);
    float* row = runs.cells.source.rows + (u64)runs.rows[run.begin] * job.stride;
    Head head = *reinterpret_cast<const Head*>(row + job.head);
    const bool is_new = !(head.flags & EXISTS);
    const Scalars sum = sum_scalars(runs, run);
    if (is_new && job.has_admission && !sum.admits && !(sum.click > 0.0)) return false;
    if (job.counts) {
        head.show += sum.show;
        head.click += sum.click;
        head.delta_score += score(job, sum.show, sum.click);
    }

    // Unless it is eager, a new vector gets none of this step's gradient, which was taken while it
    // read as zeros.
    const bool has_learning_vector = (head.flags & HAS_VECTOR) || job.is_eager;
    const bool is_due = job.threshold == 0.0f || score(job, head.show, head.click) >= job.threshold;
    if (!(head.flags & HAS_VECTOR) && is_due && runs.width > 0) {
        for (u32 index = lane; index < runs.width && !job.is_eager; index += runs.lanes) {
            const float weight = initial_weight(head.seed, index, job.initial_range);
            row[SCALARS + index] = job.is_half ? round_to_nearest_half(weight) : weight;
        }
        if (lane == 0) {
            if (job.embedx.count > 0) initialize(job.vector_rule, row + job.embedx.shared);
            if (job.expand.count > 0) initialize(job.vector_rule, row + job.expand.shared);
        }
        head.flags |= HAS_VECTOR;
        // The other lanes may be about to read that state.
        __syncwarp(mask);
    }
    if (has_learning_vector) {
        const u64 step = runs.cells.source.step;
        const u32 noise = job.is_half ? (u32)(mix(draw(0, step) ^ head.seed) >> 32) : 0;
        update_part(job, row, job.embedx, run, all_shows(sum), noise, mask);
        update_part(job, row, job.expand, run, all_shows(sum), noise, mask);
    }
    // As in `update_part`, but for the head.
    __syncwarp(mask);
    if (lane == 0) update_scalars(job, row, head, sum);
    return is_new;
}

// Adds the number of new keys to the status word.
WIDE_KERNEL update(Update job) {
    locate(job.runs);
    const Runs& runs = job.runs;
    const u32 lane = threadIdx.x % WARP;
    if (thread_number() - lane >= runs.count || is_refused(runs.verdict)) return;
    float new_keys = 0.0f;
    for_runs(runs, [&](Stretch run) {
        if (update_row(job, run) && lane % runs.lanes == 0) new_keys += 1.0f;
    });
    // One atomic for the warp: in a first pass nearly every key is new.
    new_keys = sum_lanes(new_keys, ALL_LANES, WARP);
    if (lane == 0 && new_keys > 0.0f) atomicAdd(runs.verdict.status, (u64)new_keys);
}
