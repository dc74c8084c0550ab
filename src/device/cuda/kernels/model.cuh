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

// The settings of src/model/, which has their meanings.
struct ModelRates {
    double learning_rate;
    double bias_share;
    double min_bias_curvature;
    double max_bias_curvature;
    float max_deviations;
    float damping;
    u32 mean_window;
    u32 sampled_records;
};

// For one step: a feature's mean, one over its deviation, and its weight.
struct alignas(16) Scaling {
    float mean;
    float scale;
    float weight;
    u32 column;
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
    // The loss, its slope and curvature in the bias, and its slope in each weight.
    double* sums;
    double* loss;
    float* gate;
    u32* steps;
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
    u32 padding;
};

constexpr u32 NO_COLUMN = 0xffffffffu;
constexpr u32 BIAS_SUMS = 3;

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

INLINE float standardized(const Model& model, u64 record, Scaling scaling) {
    const float deviations =
        (float_at(model, record, scaling.column) - scaling.mean) * scaling.scale;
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
    const u32 column = column_of(model, number);
    const double sampled = model.state->sampled + sample;
    if (sample > 0) {
        const double before = model.state->sampled,
                     missed = model.missed ? model.missed[number] : 0.0;
        if (before == missed) feature.mean = float_at(model, 0, column);
        double sum = 0.0, squares = 0.0;
        for (u32 record = 0; record < sample; ++record) {
            const double deviation = float_at(model, record, column) - feature.mean;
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
    model.scalings[number] = {(float)feature.mean, (float)scale, (float)feature.weight, column};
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
    for (u32 at = 0; at < model.record_len; at += model.width) linear += rows[at];
    for (u32 column = 1 + lane; column < model.width; column += model.lanes) {
        float total = 0.0f;
        for (u32 at = column; at < model.record_len; at += model.width) {
            products += total * (rows[at] - means[at]);
            total += rows[at] - means[at];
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
        for (u32 at = column; at < model.record_len; at += model.width) {
            rows[at] = slope * damping * (total - (rows[at] - means[at])) * weight;
        }
    }
}

// A block for each of the sums.
KERNEL model_sums(const Model model) {
    double sum = 0.0;
    for (u64 record = threadIdx.x; record < model.records; record += THREADS) {
        const float prediction = model.predictions[record], label = model.labels[record];
        const float weight = weight_of(model, record), error = (prediction - label) * weight;
        if (blockIdx.x == 0) sum += log_loss(fabs((double)prediction - label));
        else if (blockIdx.x == 1) sum += error;
        else if (blockIdx.x == 2) sum += prediction * (1.0f - prediction) * weight;
        else sum += error * standardized(model, record, model.scalings[blockIdx.x - BIAS_SUMS]);
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) model.sums[blockIdx.x] = sum;
}

// Its threads are those of `model_observe`.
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
    }
}
