// Every kernel, as one translation unit. `make kernels` turns it into kernels.ptx.
//
// No header of CUDA's is used, so NVRTC alone compiles this. Blocks never wait for each other, and
// no float is added atomically.

#include "common.cuh"
#include "batch.cuh"
#include "pull.cuh"
#include "list.cuh"
#include "sort.cuh"
#include "sums.cuh"
#include "rules.cuh"
#include "halves.cuh"
#include "update.cuh"
#include "scores.cuh"
#include "model.cuh"
