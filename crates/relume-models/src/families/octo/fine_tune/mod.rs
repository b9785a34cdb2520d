//! Octo for a trainer: the model that a run makes of a checkpoint, and its loss over a batch.
//!
//! | module | its job |
//! |---|---|
//! | `retarget` | the config and the side files for another robot |
//! | `settings` | what `config.json` says of training alone |
//! | `example` | what a loss is of, and a ready batch of that |
//! | `language` | the frozen T5, once for each instruction |
//! | `trunk` | from examples to the tokens that the head reads, with `sequence` and `pictures` |
//! | `loss` | from those to each head's loss |

mod example;
mod language;
mod loss;
mod pictures;
mod retarget;
mod sequence;
mod settings;
mod trunk;

use std::any::Any;
use std::collections::HashSet;
use std::sync::Arc;

use relume_compute::Cpu;
use relume_diagnostic::{At, Diagnostic, Result, message, setting};
use relume_formats::Checkpoint;
use relume_tensor::{DType, Tensor};

pub use self::example::{Draws, Inputs, Labels};
pub use self::language::LanguageEncoder;
pub use self::retarget::{HeadKind, Robot};
pub use self::settings::{Settings, TrainedPart};
pub use self::trunk::{Encode, Readouts};
use super::config::{Config, Normalization};
use super::example::EXAMPLE_BATCH;
pub use super::inputs::{Frame, Instruction, Task};
use super::statistics::STATISTICS;
use super::training::FINETUNE_CONFIG;
use super::{fresh, inputs, naming};
use crate::contract::export::Parameters;
use crate::contract::graph::{Graph, Loss};
use crate::contract::policy::{PolicyInterface, Tensors};
use crate::contract::recognised::{Model, Recognised};
use crate::contract::training::Trainable;
use crate::contract::{Naming, Parameter, Role, SideFile, Stored, beside};

/// An Octo that is about to be trained.
pub struct FineTune {
    config: Config,
    /// The source, with freshly drawn tensors in place of those that no longer fit.
    checkpoint: Checkpoint,
    recognised: Recognised,
    files: Vec<(&'static str, SideFile)>,
}

/// The stored tensors that differ between a source and the model for another robot.
pub struct Refit {
    /// Those that the source lacks, or has in another shape.
    pub drawn: Vec<String>,
    /// Those of the source that have no place.
    pub dropped: Vec<String>,
}

impl FineTune {
    /// The model as it is. Fails for any other family.
    pub fn new(recognised: &Recognised, source: &Checkpoint) -> Result<Self> {
        let Model { spec, naming } = recognised.sound().at(&source.path)?;
        let Some(config) = (&**spec as &dyn Any).downcast_ref::<Config>() else {
            let cause = format!("it is a {}, and of the robot policies relume trains only Octo", recognised.info.name);
            return Err(Diagnostic::input(Diagnostic::at(&source.path, cause)));
        };
        let names = ["config.json", FINETUNE_CONFIG, STATISTICS, EXAMPLE_BATCH];
        let files = names.into_iter().filter_map(|name| Some((name, beside(source, name)?))).collect();
        let mut own =
            Self { config: config.clone(), checkpoint: source.clone(), recognised: recognised.clone(), files };
        own.name_parameters(naming.unused.clone());
        Ok(own)
    }

    /// Makes it a model of the `robot`. As in Octo, a tensor is kept if its name and its shape stay the same.
    pub fn retarget(&mut self, robot: &Robot, seed: u64) -> Result<Refit> {
        let file = self.checkpoint.settings.config.clone().unwrap_or_default();
        let (config, file, files) = retarget::apply(&self.config, file, robot).at(&self.checkpoint.path)?;
        (self.config, self.checkpoint.settings.config, self.files) = (config, Some(file), files);

        let (mut wanted, mut drawn) = (HashSet::new(), Vec::new());
        for (place, parameter) in fresh::naming(&self.config)?.parameters.iter().enumerate() {
            let Stored { name, shape, .. } = &parameter.stored;
            let fits = self.checkpoint.get(name).is_some_and(|tensor| tensor.shape.as_ref() == Some(shape));
            if wanted.insert(name.clone()) && !fits {
                let values = fresh::initialiser(&self.config, parameter).draw(shape, seed, place);
                let values = values.ok_or_else(|| format!("there is not enough memory for {name}"))?;
                self.checkpoint.tensors.retain(|tensor| tensor.name != *name);
                self.checkpoint.announce(&(name.clone(), DType::F32, shape.clone()), Some(&values));
                drawn.push(name.clone());
            }
        }
        let unused = self.naming().unused.clone();
        let has_no_place = |name: &String| !wanted.contains(name) && !unused.contains(name);
        let dropped = self.checkpoint.parameters().map(|tensor| tensor.name.clone()).filter(has_no_place).collect();
        self.name_parameters(unused);
        Ok(Refit { drawn, dropped })
    }

    fn name_parameters(&mut self, unused: Vec<String>) {
        let mut naming = Naming { unused, ..naming::enumerate(&self.config) };
        // Inference cuts a patch encoder's kernel in two. Here it is a matrix over whole patches.
        for parameter in naming.parameters.iter_mut().filter(|it| it.name.ends_with(".stem.patches.kernel")) {
            parameter.name.truncate(parameter.name.len() - ".kernel".len());
            parameter.shape = vec![parameter.shape[3], parameter.shape[..3].iter().product()];
            (parameter.role, parameter.stored.transposed) = (Role::Matrix, true);
        }
        self.recognised.model = Some(Model { spec: Box::new(self.config.clone()), naming });
    }

    fn naming(&self) -> &Naming {
        &self.recognised.model.as_ref().expect("it was sound").naming
    }

    /// What it takes and gives.
    pub fn interface(&self) -> PolicyInterface {
        self.config.facts().interface
    }

    /// Whether its actions were scaled by their bounds, and not by their mean and deviation.
    pub fn normalises_by_bounds(&self) -> bool {
        matches!(self.config.normalization, Normalization::Bounds)
    }

    /// The least and the greatest normalised action that its head can give.
    pub fn reach(&self) -> [f32; 2] {
        match self.config.discrete {
            Some(discrete) => discrete.bins.range.unwrap_or([f32::MIN, f32::MAX]),
            None => [-self.config.max_action, self.config.max_action],
        }
    }

    /// The tokens of a window that has all its inputs.
    pub fn tokens(&self) -> usize {
        let c = &self.config;
        let of_frame: usize = c.groups().map(|group| c.tokens(group)).sum();
        c.language.as_ref().map_or(0, |language| language.tokens) + c.window * of_frame
    }

    /// The training settings of its `config.json`. A `dropout` of 0 turns all off, and another is the transformer's.
    pub fn settings(&self, dropout: Option<f32>) -> Result<Settings> {
        let file = self.checkpoint.settings.config.clone().unwrap_or_default();
        sequence::check(&self.config).and_then(|()| Settings::read(&file, dropout)).at(&self.checkpoint.path)
    }

    /// Its parameters but T5's, of which those of the `part` learn.
    pub fn trainable(&self, part: TrainedPart, settings: &Settings) -> Result<Trainable<'_>> {
        let is_frozen = |parameter: &Parameter| settings.freezes(part, &parameter.stored.name);
        let (of_t5, others): (Vec<_>, Vec<_>) = self.naming().parameters.iter().cloned().partition(|it| self.is_t5(it));
        if settings.trains_encoder && !of_t5.iter().all(is_frozen) {
            let cause = "its config.json sets finetune_encoder, and training the language encoder is not implemented";
            let remedy = message!("set that to false, or give {}", setting("train").to("head"));
            return Err(Diagnostic::at(&self.checkpoint.path, cause).remedy(remedy));
        }
        let (frozen, trained): (Vec<_>, Vec<_>) = others.into_iter().partition(is_frozen);
        if trained.is_empty() {
            return Err(Diagnostic::at(
                &self.checkpoint.path,
                "the frozen_keys of its config.json leave nothing to train",
            ));
        }
        let parameters = Parameters::stored(&self.recognised, &self.checkpoint)?;
        Ok(Trainable::in_part(parameters, &trained, frozen, |parameter| parameter.stored.name.contains("kernel")))
    }

    fn is_t5(&self, parameter: &Parameter) -> bool {
        self.config.language.as_ref().is_some_and(|it| parameter.stored.name.starts_with(&naming::t5_scope(&it.name)))
    }

    /// Whether a stored tensor is one of those before the head.
    pub fn is_of_trunk(tensor: &str) -> bool {
        tensor.starts_with(naming::ROOT)
    }

    /// The bytes of the language encoder's weights, and those of its output for one instruction.
    pub fn language_bytes(&self) -> [usize; 2] {
        let of_t5 = self.naming().parameters.iter().filter(|it| self.is_t5(it));
        let weights = of_t5.map(|parameter| parameter.shape.iter().product::<usize>()).sum();
        [weights, self.config.language.as_ref().map_or(0, |it| it.tokens * it.encoder.width)].map(|count| 4 * count)
    }

    /// Reads T5's weights, if it has any. They are let go once so many `instructions` have been encoded.
    pub fn language_encoder(&self, cpu: Arc<Cpu>, instructions: usize) -> Result<LanguageEncoder> {
        let parameters = self.naming().parameters.iter().filter(|it| self.is_t5(it)).cloned().collect();
        LanguageEncoder::new(
            &self.config,
            &self.checkpoint,
            &Naming { parameters, ..Naming::default() },
            cpu,
            instructions,
        )
    }

    /// An instruction of these ids, cut to the model's length. With none, it only stands in for one.
    pub fn instruction(&self, ids: Vec<u32>) -> Result<Option<Instruction>> {
        let Some(language) = &self.config.language else { return Ok(None) };
        let instruction = Instruction::padded(ids, language.tokens);
        inputs::check_instruction(&self.config, &instruction).map(|()| Some(instruction))
    }

    /// Whether an instruction's tokens reach the loss, so that it has to be encoded.
    pub fn reads(&self, instruction: &Instruction) -> bool {
        self.config.reads_instruction(instruction.is_real)
    }

    /// The examples of a batch as Octo's loader gives it. The model takes on the batch's window.
    pub fn read_batch(
        &mut self,
        tensors: &Tensors,
        settings: &Settings,
        tell: &dyn Fn(Diagnostic),
    ) -> Result<Vec<(Inputs, Labels)>> {
        let examples = example::read_batch(&self.config, settings, tensors, tell)?;
        let window = examples[0].0.frames.len();
        if std::mem::replace(&mut self.config.window, window) != window {
            self.files.retain(|(name, _)| *name != EXAMPLE_BATCH);
            self.files.push((EXAMPLE_BATCH, SideFile::Arrays(fresh::example_batch(&self.config))));
        }
        Ok(examples)
    }

    /// An example with every input, for working out the memory of a pass.
    pub fn blank(&self) -> (Inputs, Labels) {
        example::blank(&self.config)
    }

    /// Notes the pass up to the head. Each example has its key for dropout, and a frame that is real.
    pub fn trunk(
        &self,
        g: &mut dyn Graph,
        settings: &Settings,
        examples: &[(u64, &Inputs)],
        encode: &mut Encode<'_>,
    ) -> Result<Readouts> {
        trunk::forward(g, &self.config, settings, examples, encode)
    }

    /// The width of the [`Readouts`].
    pub fn width(&self) -> usize {
        self.config.width
    }

    /// Notes the head's loss. The whole batch, of which these examples may be a part, has so many `labelled` numbers.
    pub fn loss(
        &self,
        g: &mut dyn Graph,
        settings: &Settings,
        readouts: &Readouts,
        examples: &[(u64, &Labels)],
        labelled: usize,
    ) -> Loss {
        loss::of_head(g, &self.config, settings, readouts, examples, labelled)
    }

    /// The files that Octo's loader wants beside the steps.
    pub fn side_files(&self) -> &[(&'static str, SideFile)] {
        &self.files
    }

    /// The names of the tree's leaves. Those of other heads are among them, as the config still lists these.
    pub fn leaves(&self) -> Vec<&str> {
        let (Naming { parameters, unused, .. }, mut seen) = (self.naming(), HashSet::new());
        let names = parameters.iter().map(|parameter| &parameter.stored.name).chain(unused);
        names.map(String::as_str).filter(|&name| seen.insert(name)).collect()
    }

    /// A leaf is in memory on its way to the disk.
    pub fn largest_leaf_bytes(&self) -> usize {
        let elements = self.naming().parameters.iter().map(|it| it.stored.shape.iter().product::<usize>());
        elements.max().unwrap_or(0) * size_of::<f32>()
    }

    /// One of the [`leaves`](Self::leaves), as it was before training.
    pub fn leaf(&self, name: &str) -> Result<Tensor> {
        self.checkpoint.get(name).expect("every leaf is stored or drawn").read()
    }
}
