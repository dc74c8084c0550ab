//! The kernels' parameters and sizes. Each has a twin of the same name in `kernels/`, which says
//! what its fields mean. A pointer is a `u64` here, with 0 for null.

use bytemuck::{Pod, Zeroable};

pub const THREADS: usize = 256;
pub const REFUSED: u64 = 1 << 63;
pub const REPEAT: u32 = 1 << 31;
pub const UNCOUNTED: u32 = 1 << 31;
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

/// The one parameter of the kernel with this name.
pub trait KernelParams: Pod {
    const NAME: &str;
}

macro_rules! structs {
    ($($name:ident $(for $kernel:literal)? { $($field:ident: $type:ty),+ })+) => {
        $(
            #[derive(Clone, Copy, Default, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),+ }

            $(impl KernelParams for $name { const NAME: &str = $kernel; })?
        )+

        #[cfg(test)]
        const SIZES: &[(&str, usize)] = &[$($(($kernel, size_of::<$name>()),)?)+];
    };
}

structs! {
    Cells {
        numbers: u64, weights: u64, starts: u64, records: u64, slots: u64, first_record: u32,
        record_count: u32, slot_count: u32, pass_slots: u32, is_by_slot: u32, count: u32
    }
    Pull for "pull" {
        cells: Cells, rows: u64, out: u64, stride: u32, skipped: u32, width: u32, quads: u32,
        flags: u32, padding: u32
    }
    CountKeys for "count_keys" { cells: Cells, lengths: u64 }
    ListKeys for "list_keys" {
        cells: Cells, firsts: u64, rows: u64, terms: u64, gradient: u64, shows: u64, clicks: u64,
        slot_ids: u64, record_slots: u64, record_uncounted: u64, to_count: u64, admits: u64,
        columns: u32, count: u32
    }
    CheckGradient for "check_gradient" {
        cells: Cells, gradient: u64, status: u64, count: u64, first_fault: u64, columns: u32,
        ignored: u32, limit: f32, padding: u32
    }
    CheckCounts for "check_counts" {
        shows: u64, clicks: u64, status: u64, fault: u64, count: u32, most_shows: f32
    }
    Scan { values: u64, totals: u64, count: u64 }
    TotalTiles for "total_tiles" { scan: Scan }
    ScanTiles for "scan_tiles" { scan: Scan }
    Sort {
        rows: u64, order: u64, sorted_rows: u64, sorted_order: u64, places: u64, count: u32,
        shift: u32
    }
    CountDigits for "count_digits" { sort: Sort }
    PlaceDigits for "place_digits" { sort: Sort }
    Runs {
        rows: u64, order: u64, terms: u64, piece_scalars: u64, piece_vectors: u64, status: u64,
        count: u32, first_large_piece: u32, width: u32, lanes: u32
    }
    SumPieces for "sum_pieces" { runs: Runs, size: u32, padding: u32 }
    Rule {
        kind: u32, is_per_show: u32, learning_rate: f32, low: f32, high: f32, initial_g2sum: f32,
        beta1: f32, beta2: f32, epsilon: f32, beta: f32, l1: f32, l2: f32
    }
    Part { weights: u32, count: u32, shared: u32, per_weight: u32 }
    Head { show: f64, click: f64, delta_score: f32, slot: u32, flags: u32, seed: u32 }
    Update for "update" {
        runs: Runs, rows: u64, nonclk_coeff: f64, clk_coeff: f64, rounding_salt: u64,
        embed_rule: Rule, vector_rule: Rule, embed: Part, embedx: Part, expand: Part, stride: u32,
        head: u32, threshold: f32, initial_range: f32, scale: f32, counts: u32, learns: u32,
        is_half: u32, is_eager: u32, has_admission: u32
    }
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
