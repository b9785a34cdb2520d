//! A run's gin file: the model's own, or the run's if it is resumed, then what the user has overruled.

use std::path::PathBuf;

use relume_diagnostic::{At, Diagnostic, Result, message, setting};
use relume_formats::gin::Gin;
use relume_models::training::Trainable;

use crate::recipe::{Bindings, MOST_STEPS, Recipe};
use crate::start::Start;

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
    /// The file that an error in these settings names.
    path: PathBuf,
}

impl Settings {
    pub fn new(start: &Start<'_>, model: &Trainable<'_>, resumes: bool) -> Result<Self> {
        let checkpoint = start.checkpoint;
        let mut places = checkpoint.folders.iter().map(|folder| folder.join("config.gin"));
        let own = places.find(|path| checkpoint.settings.gin.is_some() && path.is_file());
        // What earlier commands overruled then stays so, unless this one says otherwise.
        let own = Some(start.out.join("config.gin")).filter(|path| resumes && path.is_file()).or(own);
        let mut text = own.as_deref().map_or_else(|| Ok(model.gin().to_owned()), relume_formats::read_text)?;
        let inherited = text.len();
        let path = own.clone().unwrap_or_else(|| checkpoint.path.clone());
        let gin = Gin::parse(&text).at(&path)?;
        if let Some(included) = gin.includes().first() {
            (start.note)(&Diagnostic::warning(message!(
                "{} includes {included:?}, whose settings are not read",
                &path
            )));
        }

        text += &start.options.bindings(&Bindings(&gin)).at(&path)?;
        if own.is_some() && start.is_overridden {
            let described = Gin::parse(model.gin()).at(&path)?;
            let line = |(module, name)| Some(format!("{module}.{name} = {}\n", described.get(name)?));
            text.extend(["import seqio\n".into()].into_iter().chain(OVERRIDABLE.into_iter().filter_map(line)));
        }
        model.check_gin(&text).at(&checkpoint.path)?;
        let gin = Gin::parse(&text).at(&path)?;
        Ok(Self { recipe: Recipe::read(&gin).at(&path)?, text, inherited, gin, path })
    }

    /// The file to write. The same command again does not lengthen it.
    pub fn text(&self) -> &str {
        let (inherited, added) = self.text.split_at(self.inherited);
        if inherited.ends_with(added) { inherited } else { &self.text }
    }

    /// Where the run ends, which the file then says too.
    pub fn last_step(&mut self, start: &Start<'_>) -> Result<u64> {
        let first = start.checkpoint.step.unwrap_or(0);
        let last = match start.options.steps {
            Some(steps) => first.saturating_add(steps.get()),
            None => {
                Bindings(&self.gin).count("train.total_steps", 0..MOST_STEPS + 1).at(&self.path)?.unwrap_or(0) as u64
            }
        };
        if last <= first {
            let fault = format!("the model is at step {first}, and no config.gin asks for more");
            return Err(Diagnostic::input(fault).remedy(message!("say how many with {}", setting("steps"))));
        } else if last > MOST_STEPS as u64 {
            let fault = format!("T5X counts only {MOST_STEPS} steps");
            return Err(Diagnostic::input(fault).remedy(message!("ask for fewer with {}", setting("steps"))));
        }
        self.text += &format!("train_script.train.total_steps = {last}\n");
        Ok(last)
    }

    /// Makes Adafactor count from the step at which it was reset, if it was, and checks the next `step`.
    pub fn count_from(&mut self, reset_at: Option<u64>, step: u64) -> Result<()> {
        if let Some(step) = reset_at {
            self.recipe.optimizer.step_offset = step as f64;
            self.text += &format!("adafactor.Adafactor.step_offset = {step}\n");
        }
        let offset = self.recipe.optimizer.step_offset;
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
