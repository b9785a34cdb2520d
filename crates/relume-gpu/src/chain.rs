//! Consecutive operations on each value, fused into one dispatch of `elements.wgsl`. For small buffers, as in a
//! diffusion step, a dispatch costs far more than its work.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use crate::kernel::{Operation, Pipeline};
use crate::memory::{Block, Memory};

/// The buffers that a chain can name.
pub const SLOTS: usize = 4;
/// The most words that list a chain's steps.
pub const CHAIN_WORDS: usize = 64;

/// One operation on a range of values.
pub struct Step<'a> {
    pub operation: Operation,
    /// A factor's bits, an activation, or where the values to write are listed.
    pub argument: u32,
    pub out: &'a Memory,
    /// An operation that takes fewer has `out` in their place.
    pub inputs: [&'a Memory; 2],
    pub range: Range<usize>,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Elements {
    steps: u32,
    step_count: u32,
    start: u32,
    count: u32,
}

pub struct Chain {
    pub pipeline: Arc<Pipeline>,
    pub range: Range<usize>,
    steps: Vec<[u32; 4]>,
    blocks: Vec<Block>,
}

impl Chain {
    pub fn new(pipeline: Arc<Pipeline>, first: &Step<'_>) -> Self {
        let mut chain = Self { pipeline, range: first.range.clone(), steps: Vec::new(), blocks: Vec::new() };
        assert!(chain.try_add(first), "a chain holds one step");
        chain
    }

    /// Whether the step fits, and was added.
    pub fn try_add(&mut self, step: &Step<'_>) -> bool {
        if self.steps.as_flattened().len() == CHAIN_WORDS || step.range != self.range {
            return false;
        }
        let known = self.blocks.len();
        let [out, a, b] = [step.out, step.inputs[0], step.inputs[1]].map(Memory::block).map(|block| {
            self.blocks.iter().position(|held| held.id == block.id).unwrap_or_else(|| {
                self.blocks.push(block.clone());
                self.blocks.len() - 1
            }) as u32
        });
        if self.blocks.len() > SLOTS {
            self.blocks.truncate(known);
            return false;
        }
        self.steps.push([step.operation as u32, out, a | b << 8, step.argument]);
        true
    }

    /// Appends its steps to the uploads.
    pub fn list(&self, uploads: &mut Vec<u32>) -> Elements {
        let [steps, step_count, start, count] =
            [uploads.len(), self.steps.len(), self.range.start, self.range.len()].map(|number| number as u32);
        uploads.extend_from_slice(self.steps.as_flattened());
        Elements { steps, step_count, start, count }
    }

    /// A slot that no step names repeats the first.
    pub fn slots(&self) -> [&Block; SLOTS] {
        std::array::from_fn(|slot| self.blocks.get(slot).unwrap_or(&self.blocks[0]))
    }
}
