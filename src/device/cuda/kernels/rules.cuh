// The update rules, with the operations of optimizer/rules.rs in the same order.

enum Kind : u32 { ADAGRAD, STD_ADAGRAD, ADAM, SHARED_ADAM, SGD, FTRL, ROW_WISE_ADAGRAD };

struct Rule {
    Kind kind;
    u32 is_per_show;
    float learning_rate;
    float low;
    float high;
    float initial_g2sum;
    float beta1;
    float beta2;
    float epsilon;
    float beta;
    float l1;
    float l2;
};

// Weights that are updated together. All but `count` are offsets into a row.
struct Part {
    u32 weights;
    u32 count;
    u32 shared;
    u32 per_weight;
};

INLINE float at_least(float value, float bound) { return value > bound ? value : bound; }
INLINE float at_most(float value, float bound) { return value < bound ? value : bound; }

// The two powers of beta, or null if the rule keeps none.
INLINE float* powers_of(const Rule& rule, float* shared) {
    return rule.kind == ADAM ? shared : rule.kind == SHARED_ADAM ? shared + 2 : nullptr;
}

INLINE void initialize(const Rule& rule, float* shared) {
    if (float* powers = powers_of(rule, shared)) {
        powers[0] = rule.beta1;
        powers[1] = rule.beta2;
    }
}

INLINE float blend(float beta, float old, float mean) { return beta * old + (1.0f - beta) * mean; }

// One lane's share of one part's step.
struct Step {
    float factor;
    float rate;
    // SharedAdam's moments.
    float first;
    float second;
    // Of this lane's gradients.
    float sum;
    float squares;
};

INLINE Step begin_step(const Rule& rule, float* shared, float scale, float shows) {
    Step step = {rule.is_per_show ? scale / at_least(shows, 1.0f) : scale, rule.learning_rate};
    if (rule.kind == ADAGRAD) {
        step.rate *= sqrtf(rule.initial_g2sum / (rule.initial_g2sum + shared[0]));
    } else if (const float* powers = powers_of(rule, shared)) {
        step.rate = rule.learning_rate * sqrtf(1.0f - powers[1]) / (1.0f - powers[0]);
    }
    if (rule.kind == SHARED_ADAM) {
        step.first = shared[0];
        step.second = shared[1];
    }
    return step;
}

// RowWiseAdaGrad's rate depends on this step's own `squares`, over all lanes.
INLINE float row_wise_rate(const Rule& rule, const float* shared, float squares, u32 count) {
    return rule.learning_rate / (sqrtf(shared[0] + squares / (float)count) + rule.epsilon);
}

// Returns the new weight, and leaves it to the caller to store.
INLINE float step_weight(const Rule& rule, Step& step, float* row, Part part, u32 index,
                         float sum) {
    const float gradient = sum * step.factor, square = gradient * gradient;
    float* state = row + part.per_weight + index;
    float value = row[part.weights + index];
    step.sum += gradient;
    step.squares += square;
    switch (rule.kind) {
    case ADAGRAD:
    case ROW_WISE_ADAGRAD:
    case SGD: value -= step.rate * gradient; break;
    case STD_ADAGRAD:
        value -= step.rate * sqrtf(rule.initial_g2sum / (rule.initial_g2sum + *state)) * gradient;
        *state += square;
        break;
    case ADAM:
    case SHARED_ADAM: {
        const bool is_own = rule.kind == ADAM;
        const float first = blend(rule.beta1, is_own ? state[0] : step.first, gradient);
        const float second = blend(rule.beta2, is_own ? state[part.count] : step.second, square);
        if (is_own) {
            state[0] = first;
            state[part.count] = second;
        }
        value -= step.rate * (first / (sqrtf(second) + rule.epsilon));
        break;
    }
    case FTRL: {
        const float per_rate = 1.0f / rule.learning_rate, old_sum = state[part.count];
        const float root = sqrtf(old_sum + square);
        const float z = state[0] + gradient - (root - sqrtf(old_sum)) * per_rate * value;
        state[0] = z;
        state[part.count] = old_sum + square;
        const float curvature = (rule.beta + root) * per_rate + rule.l2;
        value = (at_most(at_least(z, -rule.l1), rule.l1) - z) / at_least(curvature, 1e-18f);
    }
    }
    return at_most(at_least(value, rule.low), rule.high);
}

INLINE bool keeps_squares(const Rule& rule) {
    return rule.kind == ADAGRAD || rule.kind == ROW_WISE_ADAGRAD;
}

// For one lane to call, once `step` has the sums of all lanes.
INLINE void end_step(const Rule& rule, const Step& step, float* shared, u32 count) {
    if (keeps_squares(rule)) shared[0] += step.squares / (float)count;
    if (rule.kind == SHARED_ADAM) {
        shared[0] = blend(rule.beta1, step.first, step.sum / (float)count);
        shared[1] = blend(rule.beta2, step.second, step.squares / (float)count);
    }
    if (float* powers = powers_of(rule, shared)) {
        powers[0] = powers[0] < 1e-30f ? 0.0f : powers[0] * rule.beta1;
        powers[1] = powers[1] < 1e-30f ? 0.0f : powers[1] * rule.beta2;
    }
}
