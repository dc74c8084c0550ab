//! The text tables of Paddle's parameter server: `MODEL/000/part-SSS-NNNNN`, one key to a line.

mod read;
mod write;

pub use read::import_paddle;
pub use write::export_paddle;

use crate::error::{Result, require};
use crate::optimizer::Optimizer;
use crate::table::Table;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accessor {
    /// `CtrCommonAccessor` and `SparseAccessor`.
    Common,
    /// `CtrDymfAccessor`, of the GPU parameter server.
    Dymf,
}

/// What the files, which have no header, do not say of themselves.
#[derive(Clone, Copy, Debug)]
pub struct PaddleFormat {
    pub accessor: Accessor,
    /// The rules of embed_w and embedx. State goes across only where the table has the same.
    pub optimizers: [Optimizer; 2],
    pub table_id: u32,
}

/// The numbers of floats in a line.
struct LineShape {
    dim: usize,
    states: [usize; 2],
    /// Whether each state means the same in the table.
    has_same_rule: [bool; 2],
}

impl PaddleFormat {
    fn widths(&self, table: &Table) -> Result<LineShape> {
        let dim = table.layout().embedx_dim;
        require!(table.layout().expand_dim == 0, "Paddle's tables have no expand vector");
        let used = &self.optimizers[..table.formats().len()];
        for rule in used.iter().map(Optimizer::name) {
            require!(
                !matches!(rule, "Ftrl" | "RowWiseAdaGrad"),
                "Paddle has no {rule} rule; name the rule of its files, as in optimizer=boxps.optim.AdaGrad()"
            );
        }
        let own = table.config().optimizers();
        let state = |part: usize| {
            let shape = self.optimizers[part].state_shape();
            shape.shared + shape.per_weight * [1, dim][part]
        };
        let has_same_rule = [0, 1].map(|part| self.optimizers[part].name() == own[part].name());
        Ok(LineShape { dim, states: [0, 1].map(state), has_same_rule })
    }

    fn folder_name(&self) -> String {
        format!("{:03}", self.table_id)
    }
}
