// The built-in factorization machine. src/model/ has the same steps for the CPU, with their
// reasons.

// A Feature for each dense float follows it, and then the mean of each column of a record's rows.
struct ModelHead {
    double bias;
    double seen;
    double sampled;
    double means_seen;
};

struct Feature {
    double mean;
    double squared_deviations;
    double weight;
    double g2sum;
};

struct Knot {
    double smooth;
    double spike;
    double smooth_g2sum;
    double spike_z;
    double spike_g2sum;
};

struct Segment {
    float start;
    float scale;
};

// The settings of src/model/, which has their meanings.
struct ModelRates {
    double learning_rate;
    double bias_share;
    double min_bias_curvature;
    double max_bias_curvature;
    double smooth_rate;
    double spike_rate;
    double significance;
    float largest_value;
    u32 stride;
    float max_deviations;
    float damping;
    u32 mean_window;
    u32 sampled_records;
};

// For one step: a feature's mean, one over its deviation, its weight and its fences.
struct alignas(16) Scaling {
    float mean;
    float scale;
    float weight;
    u32 column;
    float low;
    float high;
};

struct Model {
    ModelRates rates;
    ModelHead* state;
    // The state with this step's sample in it. It becomes the state unless the step is refused.
    ModelHead* observed;
    // For each feature, the sampled records from before it was added. Null if there are none.
    const double* missed;
    Scaling* scalings;
    const float* floats;
    const u64* ints;
    // The pulled rows, which are then overwritten with their gradient.
    float* pooled;
    float* predictions;
    float* labels;
    // The loss, its slope and curvature in the bias, and its slope in each weight and knot.
    double* sums;
    double* loss;
    float* gate;
    u32* steps;
    // Two for each feature, or null.
    const float* fences;
    // For each curve: its feature, the segments between its knots, what those have learned, and
    // where each record lies among them.
    const u32* curve_features;
    const Segment* segments;
    Knot* knots;
    float* positions;
    // For each slot, the factor on the pairs among its own keys. Null for all 0.
    const float* inner_pairs;
    u32 records;
    u32 float_width;
    u32 int_width;
    u32 features;
    // Of a pulled row, and of a record's rows.
    u32 width;
    u32 record_len;
    // Columns of the dense slots, or NO_COLUMN.
    u32 float_label;
    u32 int_label;
    u32 weight_column;
    u32 learns;
    u32 lanes;
    u32 curves;
};

constexpr u32 NO_COLUMN = 0xffffffffu;
constexpr u32 BIAS_SUMS = 3;
constexpr u32 KNOTS = 33;

INLINE Feature* features_of(ModelHead* head) { return reinterpret_cast<Feature*>(head + 1); }

INLINE float* means_of(const Model& model, ModelHead* head) {
    return reinterpret_cast<float*>(features_of(head) + model.features);
}

INLINE float float_at(const Model& model, u64 record, u32 column) {
    return model.floats[record * model.float_width + column];
}

INLINE float weight_of(const Model& model, u64 record) {
    return model.weight_column == NO_COLUMN ? 1.0f : float_at(model, record, model.weight_column);
}

INLINE float fenced(const Model& model, u64 record, Scaling scaling) {
    return at_most(at_least(float_at(model, record, scaling.column), scaling.low), scaling.high);
}

INLINE float standardized(const Model& model, u64 record, Scaling scaling) {
    const float deviations = (fenced(model, record, scaling) - scaling.mean) * scaling.scale;
    return at_most(at_least(deviations, -model.rates.max_deviations), model.rates.max_deviations);
}

// Features are the dense floats but the label and the weight.
INLINE u32 column_of(const Model& model, u32 feature) {
    const u32 low = min(model.float_label, model.weight_column);
    const u32 high = max(model.float_label, model.weight_column);
    feature += feature >= low;
    return feature + (feature >= high && high != low);
}

INLINE void observe_feature(const Model& model, u32 number, u32 sample) {
    Feature feature = features_of(model.state)[number];
    Scaling scaling = {0.0f, 0.0f, (float)feature.weight, column_of(model, number)};
    scaling.low = model.fences ? model.fences[2 * number] : -3.4028234e38f;
    scaling.high = model.fences ? model.fences[2 * number + 1] : 3.4028234e38f;
    const double sampled = model.state->sampled + sample;
    if (sample > 0) {
        const double before = model.state->sampled,
                     missed = model.missed ? model.missed[number] : 0.0;
        if (before == missed) feature.mean = fenced(model, 0, scaling);
        double sum = 0.0, squares = 0.0;
        for (u32 record = 0; record < sample; ++record) {
            const double deviation = fenced(model, record, scaling) - feature.mean;
            sum += deviation;
            squares += deviation * deviation;
        }
        const double count = sampled - missed, earlier = feature.squared_deviations;
        feature.mean += sum / count;
        const double added = fmax(squares - sum * sum / count, 0.0);
        feature.squared_deviations =
            missed == 0.0 ? earlier + added
                          : (earlier * (before - missed) / before + added) * sampled / count;
    }
    features_of(model.observed)[number] = feature;
    const double squares = feature.squared_deviations;
    const double scale = squares == 0.0 ? 0.0 : fmin(sqrt(sampled / squares), 3.4028234e38);
    scaling.mean = (float)feature.mean;
    scaling.scale = (float)scale;
    model.scalings[number] = scaling;
}

// A thread for the head, for each feature, and for each column of a record's rows.
KERNEL model_observe(const Model model) {
    const u32 sample = model.learns ? min(model.records, model.rates.sampled_records) : 0;
    const u32 rows = model.width > 1 ? sample : 0, window = model.rates.mean_window;
    const ModelHead head = *model.state;
    if (thread_number() == 0) {
        *model.observed = {head.bias, head.seen + (model.learns ? model.records : 0),
                           head.sampled + sample, (double)min((u32)head.means_seen + rows, window)};
    } else if (thread_number() <= model.features) {
        observe_feature(model, (u32)thread_number() - 1, sample);
    } else if (const u64 column = thread_number() - 1 - model.features; column < model.record_len) {
        float mean = means_of(model, model.state)[column];
        for (u32 record = 0; record < rows; ++record) {
            const float weight = 1.0f / (float)min((u32)head.means_seen + record + 1, window);
            mean += (model.pooled[(u64)record * model.record_len + column] - mean) * weight;
        }
        means_of(model, model.observed)[column] = mean;
    }
}

INLINE float label_of(const Model& model, u64 record) {
    if (model.float_label != NO_COLUMN) return float_at(model, record, model.float_label);
    if (model.int_label == NO_COLUMN) return 0.0f;
    return (float)(long long)model.ints[record * model.int_width + model.int_label];
}

INLINE float inner_pairs_of(const Model& model, u32 slot) {
    return model.inner_pairs ? model.inner_pairs[slot] : 0.0f;
}

// Also keeps the record's position on the curve.
INLINE float curve_at(const Model& model, u64 record, u32 curve) {
    const float raw = float_at(model, record, column_of(model, model.curve_features[curve]));
    const float value =
        at_most(at_least(raw, -model.rates.largest_value), model.rates.largest_value);
    float position = 0.0f;
#pragma unroll 4
    for (u32 at = 0; at < KNOTS - 1; ++at) {
        const Segment segment = model.segments[curve * (KNOTS - 1) + at];
        position += at_most(at_least((value - segment.start) * segment.scale, 0.0f), 1.0f);
    }
    model.positions[(u64)curve * model.records + record] = position;
    const u32 below = min((u32)position, KNOTS - 2);
    const Knot* knot = model.knots + curve * KNOTS + below;
    const float low = (float)(knot[0].smooth + knot[0].spike);
    return low + (position - (float)below) * ((float)(knot[1].smooth + knot[1].spike) - low);
}

// A group of lanes for each record. They divide the columns of its vectors among them.
KERNEL model_score(const Model model) {
    const u64 record = thread_number() / model.lanes;
    if (record >= model.records) return;
    const u32 lane = threadIdx.x % model.lanes, mask = group_mask(model.lanes);
    const float* means = means_of(model, model.observed);
    float* rows = model.pooled + record * model.record_len;
    float dense = 0.0f, linear = 0.0f, products = 0.0f;
    for (u32 feature = 0; feature < model.features; ++feature) {
        const Scaling scaling = model.scalings[feature];
        dense += standardized(model, record, scaling) * scaling.weight;
    }
    float curves = 0.0f;
    for (u32 curve = lane; curve < model.curves; curve += model.lanes)
        curves += curve_at(model, record, curve);
    if (model.curves > 0) dense += sum_lanes(curves, mask, model.lanes);
    for (u32 at = 0; at < model.record_len; at += model.width) linear += rows[at];
    for (u32 column = 1 + lane; column < model.width; column += model.lanes) {
        float total = 0.0f;
        for (u32 at = column, slot = 0; at < model.record_len; at += model.width, ++slot) {
            const float value = rows[at] - means[at], inner = inner_pairs_of(model, slot);
            products += (total + 0.5f * inner * value) * value;
            total += value;
        }
    }
    const float damping = model.rates.damping, pairs = sum_lanes(products, mask, model.lanes);
    const float logit = ((float)model.state->bias + dense) + damping * (linear + damping * pairs);
    const float prediction = 1.0f / (1.0f + expf(-logit));
    const float label = label_of(model, record), weight = weight_of(model, record);
    if (lane == 0) {
        model.predictions[record] = prediction;
        model.labels[record] = label;
        const bool is_fit = prediction >= 0.0f && (label == 0.0f || label == 1.0f);
        if (!is_fit || (model.learns && weight < 0.0f)) *model.gate = 1.0f;
    }
    if (!model.learns) return;
    const float slope = (prediction - label) * (1.0f / (float)model.records) * damping;
    // Every lane has read embed_w before one of them overwrites it.
    __syncwarp(mask);
    for (u32 at = 0; lane == 0 && at < model.record_len; at += model.width)
        rows[at] = slope * weight;
    for (u32 column = 1 + lane; column < model.width; column += model.lanes) {
        float total = 0.0f;
        for (u32 at = column; at < model.record_len; at += model.width)
            total += rows[at] - means[at];
        for (u32 at = column, slot = 0; at < model.record_len; at += model.width, ++slot) {
            const float own = (1.0f - inner_pairs_of(model, slot)) * (rows[at] - means[at]);
            rows[at] = slope * damping * (total - own) * weight;
        }
    }
}

// How much of a knot's height a record gets. Knots are numbered through all curves.
INLINE float share_of(const Model& model, u64 record, u32 knot) {
    const float position = model.positions[(u64)(knot / KNOTS) * model.records + record];
    return at_least(1.0f - fabsf(position - (float)(knot % KNOTS)), 0.0f);
}

// A block for each of the sums.
KERNEL model_sums(const Model model) {
    const u32 first_knot = BIAS_SUMS + model.features;
    double sum = 0.0;
    for (u64 record = threadIdx.x; record < model.records; record += THREADS) {
        const float prediction = model.predictions[record], label = model.labels[record];
        const float weight = weight_of(model, record), error = (prediction - label) * weight;
        if (blockIdx.x == 0) sum += log_loss(fabs((double)prediction - label));
        else if (blockIdx.x == 1) sum += error;
        else if (blockIdx.x == 2) sum += prediction * (1.0f - prediction) * weight;
        else if (blockIdx.x >= first_knot)
            sum += error * share_of(model, record, blockIdx.x - first_knot);
        else sum += error * standardized(model, record, model.scalings[blockIdx.x - BIAS_SUMS]);
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) model.sums[blockIdx.x] = sum;
}

INLINE void learn_curve(const Model& model, u32 curve) {
    const ModelRates& rates = model.rates;
    const double* sums = model.sums + BIAS_SUMS + model.features + curve * KNOTS;
    Knot* knots = model.knots + curve * KNOTS;
    for (u32 middle = 0; middle < KNOTS; middle += rates.stride) {
        const u32 first = middle == 0 ? 0 : middle - rates.stride + 1;
        const u32 end = min(middle + rates.stride, KNOTS);
        const auto share = [&](u32 at) { return 1.0 - fabs((double)at - middle) / rates.stride; };
        double gradient = 0.0;
#pragma unroll 1
        for (u32 at = first; at < end; ++at) gradient += share(at) * sums[at];
        knots[middle].smooth_g2sum += gradient * gradient;
        const double step = rates.smooth_rate * gradient / (1.0 + sqrt(knots[middle].smooth_g2sum));
#pragma unroll 1
        for (u32 at = first; at < end; ++at) knots[at].smooth -= share(at) * step;
    }
#pragma unroll 1
    for (u32 at = 0; at < KNOTS; ++at) {
        Knot& knot = knots[at];
        if (sums[at] == 0.0) continue;
        const double before = sqrt(knot.spike_g2sum);
        knot.spike_g2sum += sums[at] * sums[at];
        const double root = sqrt(knot.spike_g2sum);
        knot.spike_z += sums[at] - (root - before) / rates.spike_rate * knot.spike;
        const double chance = rates.significance * sqrt(1.0 + knot.spike_g2sum);
        const double within = fmin(fmax(knot.spike_z, -chance), chance);
        knot.spike = (within - knot.spike_z) * rates.spike_rate / (1.0 + root);
    }
}

// Its threads are those of `model_observe`, and then one for each curve.
KERNEL model_learn(const Model model) {
    if (*model.gate != 0.0f) return;
    const ModelRates& rates = model.rates;
    if (thread_number() == 0) {
        *model.loss = model.sums[0] / model.records;
        ++*model.steps;
    }
    if (!model.learns) return;
    if (thread_number() == 0) {
        ModelHead head = *model.observed;
        const double earlier = model.sums[2] * rates.bias_share * head.seen / model.records;
        const double curvature =
            model.sums[2] + fmin(fmax(earlier, rates.min_bias_curvature), rates.max_bias_curvature);
        head.bias -= fmin(fmax(model.sums[1] / curvature, -1.0), 1.0);
        *model.state = head;
    } else if (thread_number() <= model.features) {
        const u32 number = (u32)thread_number() - 1;
        const double gradient = model.sums[BIAS_SUMS + number];
        Feature feature = features_of(model.observed)[number];
        feature.g2sum += gradient * gradient;
        feature.weight -= rates.learning_rate * gradient / (1.0 + sqrt(feature.g2sum));
        features_of(model.state)[number] = feature;
    } else if (const u64 column = thread_number() - 1 - model.features; column < model.record_len) {
        means_of(model, model.state)[column] = means_of(model, model.observed)[column];
    } else if (column - model.record_len < model.curves) {
        learn_curve(model, (u32)(column - model.record_len));
    }
}
