//! A run's gin file: the model's own, or the run's if it is resumed, then what the user has overruled.

use std::num::NonZeroU64;
use std::path::PathBuf;

use relume_diagnostic::{At, Diagnostic, Result, message, setting};
use relume_formats::gin::Gin;
use relume_models::training::Trainable;

use super::bindings::Bindings;
use super::export;
use crate::job::Job;
use crate::optimizer::{Adafactor, OptimizerSettings};
use crate::recipe::Recipe;

/// What overrides and another tokenizer can change, with the module that each is in.
const OVERRIDABLE: [(&str, &str); 3] = [
    ("network", "T5Config.mlp_activations"),
    ("seqio", "SentencePieceVocabulary.sentencepiece_model_file"),
    ("seqio", "SentencePieceVocabulary.extra_ids"),
];

pub struct Settings {
    text: String,
    /// How much of the text was read, and not added.
    inherited: usize,
    pub gin: Gin,
    pub recipe: Recipe,
    /// Whether the text is a file's, and not made from the model's config.
    is_from_file: bool,
    /// The file that an error in these settings names.
    path: PathBuf,
}

impl Settings {
    pub fn new(job: &Job<'_>, model: &Trainable<'_>, resumes: bool) -> Result<Self> {
        let checkpoint = job.checkpoint;
        let mut places = checkpoint.folders.iter().map(|folder| folder.join("config.gin"));
        let own = places.find(|path| checkpoint.settings.gin.is_some() && path.is_file());
        // What earlier commands overruled then stays so, unless this one says otherwise.
        let own = Some(job.out.join("config.gin")).filter(|path| resumes && path.is_file()).or(own);
        let text = own.as_deref().map_or_else(|| Ok(model.gin().to_owned()), relume_formats::read_text)?;
        let inherited = text.len();
        let path = own.clone().unwrap_or_else(|| checkpoint.path.clone());
        let gin = Gin::parse(&text).at(&path)?;
        if let Some(included) = gin.includes().first() {
            (job.note)(&Diagnostic::warning(message!("{} includes {included:?}, whose settings are not read", &path)));
        }

        let mut recipe = Recipe::from_gin(&gin, job.options).at(&path)?;
        recipe.first_step = checkpoint.step.unwrap_or(0);
        recipe.end_after(job.options.steps)?;
        if (1..=recipe.first_step).contains(&recipe.last_step) {
            let fault = format!("the model is at step {}, and its config.gin asks for no more", recipe.first_step);
            return Err(Diagnostic::input(fault).remedy(message!("say how many with {}", setting("steps"))));
        }
        Ok(Self { recipe, text, inherited, gin, is_from_file: own.is_some(), path })
    }

    /// Ends the run after the `usual` steps if nothing else says when, and adds what the options changed to the text.
    pub fn complete(&mut self, job: &Job<'_>, model: &Trainable<'_>, usual: u64) -> Result<()> {
        let Self { recipe, text, gin, is_from_file, path, .. } = self;
        if recipe.last_step == 0 {
            recipe.end_after(NonZeroU64::new(usual))?;
        }
        *text += &export::bindings(recipe, job.options, &Bindings(gin));
        if *is_from_file && job.is_overridden {
            let described = Gin::parse(model.gin()).at(path)?;
            let line = |(module, name)| Some(format!("{module}.{name} = {}\n", described.get(name)?));
            text.extend(["import seqio\n".into()].into_iter().chain(OVERRIDABLE.into_iter().filter_map(line)));
        }
        model.check_gin(text).at(&job.checkpoint.path)?;
        *gin = Gin::parse(text).at(path)?;
        *text += &format!("train_script.train.total_steps = {}\n", recipe.last_step);
        Ok(())
    }

    /// The file to write. The same command again does not lengthen it.
    pub fn text(&self) -> &str {
        let (inherited, added) = self.text.split_at(self.inherited);
        if inherited.ends_with(added) { inherited } else { &self.text }
    }

    pub fn adafactor(&mut self) -> &mut Adafactor {
        match &mut self.recipe.optimizer {
            OptimizerSettings::Adafactor(own) => own,
            OptimizerSettings::AdamW(_) => unreachable!("a gin file gives no other"),
        }
    }

    /// Makes Adafactor count from the step at which it was reset, if it was, and checks the next `step`.
    pub fn count_from(&mut self, reset_at: Option<u64>, step: u64) -> Result<()> {
        if let Some(step) = reset_at {
            self.adafactor().step_offset = step as f64;
            self.text += &format!("adafactor.Adafactor.step_offset = {step}\n");
        }
        let offset = self.adafactor().step_offset;
        if offset > step as f64 {
            let fault = format!("Adafactor.step_offset is {offset}, after step {step}");
            return Err(
                Diagnostic::at(&self.path, fault).remedy(message!("lower it, or pass {}", setting("reset_optimizer")))
            );
        } else if !self.recipe.learning_rate(step).is_finite() {
            let fault = format!("its learning rate at step {step} is not finite");
            return Err(Diagnostic::at(&self.path, fault).remedy(message!("pass {}", setting("learning_rate"))));
        }
        Ok(())
    }
}
