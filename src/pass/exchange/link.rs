//! The way that rows and gradients take between ranks.

use std::sync::Arc;

use crate::device::DeviceArray;
use crate::device::cuda::Cuda;
use crate::distributed::{GpuTransport, GpuWords, Ranks};
use crate::pass::Wrapper;

#[derive(Clone, Copy)]
pub struct Link<'a> {
    pub ranks: &'a Ranks,
    /// Present if they go from GPU to GPU. Otherwise they pass through the hosts.
    pub(super) gpus: Option<(&'a Arc<Cuda>, &'a dyn GpuTransport)>,
}

impl<'a> Link<'a> {
    pub fn new(wrapper: &'a Wrapper, gpu: Option<&'a Arc<Cuda>>) -> Self {
        let transport = wrapper.gpu_transport.get().map(|transport| &**transport);
        Self { ranks: wrapper.ranks(), gpus: gpu.zip(transport) }
    }
}

pub(super) fn array_of(&GpuWords { address, len, stream, .. }: &GpuWords) -> DeviceArray {
    DeviceArray { address, len, stream }
}

/// The words for each rank, given its keys.
pub(super) fn per_rank(keys: &[usize], width: usize) -> Vec<usize> {
    keys.iter().map(|keys| keys * width).collect()
}
