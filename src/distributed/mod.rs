//! The processes of one job, and the calls that they make together. The package supplies the
//! transport.
//!
//! Every rank must make the same calls on a channel, in the same order. A process on its own is a
//! job of one rank, whose calls cost next to nothing.

mod failure;
mod interleaving;
mod message;
mod op;
mod queue;

use std::sync::Arc;

pub use failure::Exception;
pub use interleaving::Interleaving;
pub use message::cast;
pub use op::Op;
use queue::{Ticket, TicketQueue};

use crate::error::Result;
use crate::runtime::buffer::Shared;

/// Each has a process group of its own, so calls on different ones can overlap.
#[derive(Clone, Copy)]
pub enum Channel {
    /// Rows, gradients and sums, whose sizes every rank knows already.
    Steps,
    /// Whatever else the user's thread waits for.
    Calls,
    Loads,
}

/// `what` names the operation in errors.
pub trait Transport: Send + Sync {
    /// Sends each rank the next `send_counts[rank]` words, and returns theirs in order, aligned to
    /// 8 bytes.
    fn all_to_all(
        &self,
        channel: Channel,
        what: &str,
        words: Vec<u32>,
        send_counts: &[usize],
        recv_counts: &[usize],
    ) -> Result<Shared<u32>>;

    /// On the channel of steps. Every rank gets the same bits.
    fn sum(&self, what: &str, values: Vec<f64>) -> Result<Vec<f64>>;
}

/// 32-bit words in a GPU's memory, which are used on `stream` and live as long as `owner`.
pub struct GpuWords {
    pub address: u64,
    pub len: usize,
    pub stream: usize,
    pub owner: Box<dyn std::any::Any + Send + Sync>,
}

/// The channel of steps, for ranks that each have a GPU of their own.
pub trait GpuTransport: Send + Sync {
    fn allocate(&self, words: usize) -> Result<GpuWords>;

    /// As [`Transport::all_to_all`]. It only queues the exchange, after the work on their stream.
    fn all_to_all(
        &self,
        what: &str,
        words: &GpuWords,
        send_counts: &[usize],
        recv_counts: &[usize],
    ) -> Result<GpuWords>;
}

#[derive(Clone)]
pub struct Ranks {
    rank: usize,
    count: usize,
    channel: Channel,
    transport: Option<Arc<dyn Transport>>,
    loads: Arc<TicketQueue>,
}

impl Default for Ranks {
    fn default() -> Self {
        Self { rank: 0, count: 1, channel: Channel::Calls, transport: None, loads: Arc::default() }
    }
}

impl Ranks {
    pub fn new(rank: usize, count: usize, transport: Arc<dyn Transport>) -> Self {
        Self { rank, count, transport: Some(transport), ..Self::default() }
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn is_alone(&self) -> bool {
        self.count == 1
    }

    /// Whether it is rank 0.
    pub fn is_root(&self) -> bool {
        self.rank == 0
    }

    pub fn on(&self, channel: Channel) -> Self {
        Self { channel, ..self.clone() }
    }

    /// Loads share a channel, so they run in the order in which they were asked for.
    pub fn queue_load(&self) -> Option<Ticket> {
        (!self.is_alone()).then(|| self.loads.join())
    }

    /// As [`Transport::all_to_all`], on the channel of steps.
    pub fn all_to_all(
        &self,
        op: Op<'_>,
        words: Vec<u32>,
        send_counts: &[usize],
        recv_counts: &[usize],
    ) -> Result<Shared<u32>> {
        self.on(Channel::Steps).send_and_receive(op, words, send_counts, recv_counts)
    }

    /// Replaces each value with its sum over the ranks.
    pub fn sum(&self, op: Op<'_>, values: &mut [f64]) -> Result<()> {
        if let Some(transport) = &self.transport {
            values.copy_from_slice(&transport.sum(&op.to_string(), values.to_vec())?);
        }
        Ok(())
    }

    fn send_and_receive(
        &self,
        op: Op<'_>,
        words: Vec<u32>,
        send_counts: &[usize],
        recv_counts: &[usize],
    ) -> Result<Shared<u32>> {
        match &self.transport {
            Some(transport) => {
                transport.all_to_all(self.channel, &op.to_string(), words, send_counts, recv_counts)
            }
            None => Ok(words.into()),
        }
    }
}
