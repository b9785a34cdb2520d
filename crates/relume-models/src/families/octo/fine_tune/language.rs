//! The frozen language encoder, which runs once for each instruction.

use std::collections::HashMap;
use std::sync::Arc;

use relume_compute::Cpu;
use relume_diagnostic::Result;
use relume_formats::Checkpoint;

use crate::contract::{LoadOptions, Naming, Weights};
use crate::families::octo::config::Config;
use crate::families::octo::inputs::Instruction;
use crate::families::octo::tokens::TextEncoder;
use crate::layers::stack::Scratch;

/// T5's outputs by instruction, and T5 itself while any is yet to come.
pub struct LanguageEncoder {
    cpu: Arc<Cpu>,
    t5: Option<TextEncoder<Cpu>>,
    encoded: HashMap<Instruction, Arc<[f32]>>,
    instructions: usize,
}

impl LanguageEncoder {
    pub(super) fn new(
        c: &Config,
        checkpoint: &Checkpoint,
        naming: &Naming,
        cpu: Arc<Cpu>,
        instructions: usize,
    ) -> Result<Self> {
        let options = LoadOptions { quantize: None, threads: cpu.threads(), keep_mapped: true };
        let t5 = match c.language.as_ref().filter(|_| instructions > 0) {
            Some(language) => {
                Some(TextEncoder::bind(language, &mut Weights::load(checkpoint, naming, cpu.clone(), &options)?))
            }
            None => None,
        };
        Ok(Self { cpu, t5, encoded: HashMap::new(), instructions })
    }

    /// `[tokens, width]`. Each is encoded by itself, so that its bits do not depend on a batch.
    pub fn encode(&mut self, instruction: &Instruction) -> Result<Arc<[f32]>> {
        if let Some(known) = self.encoded.get(instruction) {
            return Ok(known.clone());
        }
        let (mut scratch, mut values) = (Scratch::default(), Vec::new());
        self.t5.as_ref().expect("the instructions were counted").forward(&self.cpu, instruction, &mut scratch)?;
        relume_compute::Backend::read(&*self.cpu, &scratch.normed, &mut values)?;
        let values = Arc::<[f32]>::from(values);
        self.encoded.insert(instruction.clone(), values.clone());
        if self.encoded.len() == self.instructions {
            self.t5 = None;
        }
        Ok(values)
    }
}
