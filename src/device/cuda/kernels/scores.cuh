// Counts predictions for a metric, as metrics/clicks.rs does.

constexpr double MIN_PROBABILITY = 1.0 / (1 << 23);

INLINE double log_loss(double error) {
    return -log(1.0 - error > MIN_PROBABILITY ? 1.0 - error : MIN_PROBABILITY);
}

struct CountScores {
    const float* predictions;
    const float* labels;
    // Whoever holds the gate has checked the predictions and labels.
    const float* gate;
    // Records without and with a click, by equal steps of the prediction.
    u32* buckets;
    // Four for each block, which only that block adds to.
    double* sums;
    u32 count;
    u32 bucket_count;
};

KERNEL count_scores(const CountScores job) {
    if (*job.gate != 0.0f) return;
    double sums[4] = {};
    for (u64 record = thread_number(); record < job.count; record += gridDim.x * THREADS) {
        const double prediction = job.predictions[record], label = job.labels[record];
        const u32 bucket = (u32)(prediction * job.bucket_count), last = job.bucket_count - 1;
        atomicAdd(&job.buckets[2 * (bucket < last ? bucket : last) + (label == 1.0)], 1u);
        const double error = fabs(prediction - label);
        sums[0] += prediction;
        sums[1] += error;
        sums[2] += error * error;
        sums[3] += log_loss(error);
    }
#pragma unroll
    for (u32 n = 0; n < 4; ++n) {
        const double sum = block_sum(sums[n]);
        if (threadIdx.x == 0) job.sums[4 * blockIdx.x + n] += sum;
    }
}
