//! The kernels' parameters and sizes. Each has a twin of the same name in `kernels/`, which says
//! what its fields mean. A pointer is a `u64` here, with 0 for null.

use bytemuck::{Pod, Zeroable};

pub const THREADS: usize = 256;
/// As many as the CPU has, so that a sum over a vector rounds alike on both.
pub const MAX_LANES: usize = 16;
pub const REFUSED: u64 = 1 << 63;
pub const REPEAT: u32 = 1 << 31;
pub const UNCOUNTED: u32 = 1 << 31;
pub const BFLOAT16: u64 = 1;
pub const TERM_BYTES: usize = 32;
pub const QUADS_PER_BLOCK: usize = 4 * THREADS;
pub const CHECKS_PER_BLOCK: usize = 8 * THREADS;
pub const SCAN_TILE: usize = 16 * THREADS;
pub const SORT_TILE: usize = 8 * THREADS;
pub const DIGITS: usize = THREADS;
pub const PIECE: usize = 32;
pub const LARGE_PIECE: usize = PIECE * PIECE;
pub const SCALARS_BYTES: usize = 32;
pub const IS_CHANGED: u32 = 4;
pub const NO_COLUMN: u32 = u32::MAX;
pub const SCALING_BYTES: usize = 32;
pub const BIAS_SUMS: usize = 3;
pub const KNOTS: usize = 33;
pub const KNOT_DOUBLES: usize = 5;

/// The one parameter of the kernel with this name.
pub trait KernelParams: Pod {
    const NAME: &str;
}

macro_rules! structs {
    ($($name:ident $(for $kernel:literal)? { $($field:ident: $type:ty),+ })+) => {
        $(
            #[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),+ }

            $(impl KernelParams for $name { const NAME: &str = $kernel; })?
        )+

        #[cfg(test)]
        const SIZES: &[(&str, usize)] = &[$($(($kernel, size_of::<$name>()),)?)+];
    };
}

structs! {
    Source {
        rows: u64, numbers: u64, weights: u64, admits: u64, starts: u64, slot_ids: u64,
        records: u64, grouped_rows: u64, grouped_order: u64, grouped_cells: u64,
        grouped_weights: u64, step: u64, first_record: u32, pass_slots: u32
    }
    Cells {
        source: Source, at_cursor: u64, slots: u64, record_count: u32, slot_count: u32,
        is_by_slot: u32, count: u32, is_weighted: u32, padding: u32
    }
    Verdict { status: u64, gate: u64 }
    DenseSource { floats: u64, ints: u64, records: u64, first_record: u64 }
    Track { first: Source, current: Source, stride: u64 }
    Cursor { first: DenseSource, next: u32, arrivals: u32 }
    GatherDense for "gather_dense" {
        source: DenseSource, cursor: u64, floats: u64, ints: u64, records: u32, float_width: u32,
        int_width: u32, tables: u32
    }
    CarryRows for "carry_rows" {
        from: u64, to: u64, numbers: u64, count: u32, stride: u32, flags: u32, padding: u32
    }
    Pull for "pull" {
        cells: Cells, out: u64, stride: u32, skipped: u32, width: u32, quads: u32, flags: u32,
        gap: u32
    }
    CountKeys for "count_keys" { cells: Cells, lengths: u64, count: u64 }
    Gradients { values: u64, shows: u64, clicks: u64, columns: u32, gap: u32 }
    ListKeys for "list_keys" {
        cells: Cells, firsts: u64, rows: u64, terms: u64, gradients: Gradients, to_count: u64,
        admits: u64, header: u32, count: u32
    }
    ListBatches for "list_batches" {
        cells: Cells, firsts: u64, bounds: u64, rows: u64, grouped_cells: u64,
        grouped_weights: u64, capacity: u32, count: u32
    }
    CheckPush for "check_push" {
        cells: Cells, gradients: Gradients, verdict: Verdict, count: u64, first_fault: u64,
        fault_of_counts: u64, ignored: u32, limit: f32, most_shows: f32, padding: u32
    }
    Scan { values: u64, totals: u64, count: u64 }
    TotalTiles for "total_tiles" { scan: Scan }
    ScanTiles for "scan_tiles" { scan: Scan }
    Sort {
        rows: u64, order: u64, sorted_rows: u64, sorted_order: u64, places: u64, count: u32,
        shift: u32, segment_tiles: u32, padding: u32
    }
    CountDigits for "count_digits" { sort: Sort }
    PlaceDigits for "place_digits" { sort: Sort }
    Runs {
        cells: Cells, rows: u64, order: u64, terms: u64, gradients: Gradients, piece_scalars: u64,
        piece_vectors: u64, verdict: Verdict, count: u32, first_large_piece: u32, width: u32,
        lanes: u32
    }
    WriteSums for "write_sums" {
        runs: Runs, sums: u64, fault: u64, header: u32, scale: f32, limit: f32, padding: u32
    }
    SumPieces for "sum_pieces" { runs: Runs, size: u32, padding: u32 }
    Rule {
        kind: u32, is_per_show: u32, learning_rate: f32, low: f32, high: f32, initial_g2sum: f32,
        beta1: f32, beta2: f32, epsilon: f32, beta: f32, l1: f32, l2: f32
    }
    Part { weights: u32, count: u32, shared: u32, per_weight: u32 }
    Head { show: f64, click: f64, delta_score: f32, slot: u32, flags: u32, seed: u32 }
    Update for "update" {
        runs: Runs, nonclk_coeff: f64, clk_coeff: f64,
        embed_rule: Rule, vector_rule: Rule, embed: Part, embedx: Part, expand: Part, stride: u32,
        head: u32, threshold: f32, initial_range: f32, scale: f32, counts: u32, learns: u32,
        is_half: u32, is_eager: u32, has_admission: u32
    }
    CountScores for "count_scores" {
        predictions: u64, labels: u64, gate: u64, buckets: u64, sums: u64, count: u32,
        bucket_count: u32
    }
    ModelRates {
        learning_rate: f64, bias_share: f64, min_bias_curvature: f64, max_bias_curvature: f64,
        smooth_rate: f64, spike_rate: f64, significance: f64, largest_value: f32, stride: u32,
        max_deviations: f32, damping: f32, mean_window: u32, sampled_records: u32
    }
    Model {
        rates: ModelRates, state: u64, observed: u64, missed: u64, scalings: u64, floats: u64,
        ints: u64, pooled: u64, predictions: u64, labels: u64, sums: u64, loss: u64, gate: u64,
        steps: u64, fences: u64, curve_features: u64, segments: u64, knots: u64, positions: u64,
        inner_pairs: u64, records: u32, float_width: u32, int_width: u32, features: u32,
        width: u32, record_len: u32, float_label: u32, int_label: u32, weight_column: u32,
        learns: u32, lanes: u32, curves: u32
    }
    ModelObserve for "model_observe" { model: Model }
    ModelScore for "model_score" { model: Model }
    ModelSums for "model_sums" { model: Model }
    ModelLearn for "model_learn" { model: Model }
}

#[cfg(test)]
mod tests {
    use crate::device::cuda::PTX;

    #[test]
    fn every_kernel_of_the_ptx_takes_as_many_bytes_as_it_is_given() {
        assert_eq!(PTX.matches(".entry ").count(), super::SIZES.len());
        for (name, size) in super::SIZES {
            assert!(
                PTX.contains(&format!(" {name}_param_0[{size}]")),
                "{name} is not {size} bytes"
            );
        }
    }
}
