//! Pull and push for a batch whose rows were fetched from their owners, and are numbered from 0.

use super::{Cpu, Target, cut};
use crate::device::{Lookup, Push, Refusal};
use crate::error::Result;
use crate::simd::{Kernel, Lanes};
use crate::table::{Bags, Gradients, RowGroups, Table};

impl Cpu {
    /// `rows` are as a pull with counts gives them.
    pub fn pool_fetched(table: &Table, rows: &[f32], lookup: Lookup<'_>, out: &mut [f32]) {
        let (picked, layout) = (lookup.bags(), table.layout());
        let (bags, columns) = (picked.view(), layout.columns(lookup.pick.has_counts));
        let (width, (_, size)) = (layout.pulled_width(), cut(table, bags));
        table.pool().for_each(out.chunks_mut(size * columns).enumerate(), |(task, out)| {
            let bags = bags.slice(task * size..task * size + out.len() / columns);
            table.simd().run(Pool { rows, width, columns, bags, out });
        });
    }

    /// Checks the pushes, which are all of one batch, and writes each of its keys' sums.
    pub fn add_up(
        &mut self,
        table: &Table,
        pushes: &[Push<'_>],
        scale: f32,
        sums: &mut [u32],
    ) -> Result<Option<Refusal>> {
        self.group_for(Sums { table, scale, sums }, pushes, scale)
    }
}

struct Sums<'a> {
    table: &'a Table,
    scale: f32,
    sums: &'a mut [u32],
}

impl Target for Sums<'_> {
    fn table(&self) -> &Table {
        self.table
    }

    fn take(self, groups: &RowGroups, gradients: impl Gradients) -> Result<()> {
        self.table.add_up(groups, gradients, self.scale, self.sums);
        Ok(())
    }
}

/// Adds up the last `columns` of the rows in each bag.
struct Pool<'a> {
    rows: &'a [f32],
    width: usize,
    columns: usize,
    bags: Bags<'a>,
    out: &'a mut [f32],
}

impl Kernel for Pool<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Self { rows, width, columns, bags, out } = self;
        for (bag, pooled) in out.chunks_exact_mut(columns).enumerate() {
            V::for_spans(
                columns,
                #[inline(always)]
                |span| {
                    let mut sum = V::splat(0.0);
                    for position in bags.start(bag)..bags.start(bag + 1) {
                        let row = &rows[(bags.rows[position] as usize + 1) * width - columns..];
                        let factor = bags.weights.map_or(1.0, |weights| weights[position]);
                        sum = sum + V::splat(factor) * V::load(&row[span.clone()]);
                    }
                    sum.store(&mut pooled[span]);
                },
            );
        }
    }
}
