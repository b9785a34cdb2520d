//! Follows a run of training, and saves it when it ends or is stopped.

mod flags;

use anyhow::{Result, bail};
use indicatif::{HumanBytes, HumanCount};
use relume::{Evaluation, TrainPlan, TrainStep, Training};

pub use self::flags::Args;
use crate::{interrupt, terminal};

impl Args {
    pub fn run(self) -> Result<()> {
        let options = self.options()?;
        let mut training =
            self.source.open_with_state(!self.reset_optimizer)?.train(&self.data, &self.out, &options)?;
        let plan = training.plan().clone();
        if plan.step >= plan.last_step {
            terminal::say(&format!("{} is already at step {}; raise --steps to go on", self.out.display(), plan.step));
            return Ok(());
        }
        self.introduce(&plan).iter().for_each(terminal::note);
        interrupt::catch();
        interrupt::acknowledge("stopping after this step, to save it; Ctrl-C again stops at once");
        if let Some(evaluation) = training.evaluate()? {
            terminal::say(&describe(plan.step, evaluation));
        }
        let mut best = None;
        let ended = self.follow(&mut training, &plan, &mut best);
        // A reader that has left is no reason to lose the steps so far.
        if ended.as_ref().is_err_and(|error| error.is::<relume::Error>()) {
            return ended;
        }
        let (step, out) = (training.save()?, self.out.display());
        if step < plan.last_step {
            bail!("{out}: stopped at step {step} of {}; the same command goes on from there", plan.last_step);
        }
        terminal::say(&format!("saved step {step} in {out}"));
        if let Some(name) = best {
            terminal::say(&format!("{} has the lowest held-out loss", self.out.join(name).display()));
        }
        Ok(())
    }

    fn follow(&self, training: &mut Training, plan: &TrainPlan, best: &mut Option<String>) -> Result<()> {
        let bar = terminal::progress((plan.last_step - plan.step) as usize, "steps");
        while !interrupt::is_requested()
            && let Some(done @ TrainStep { step, mean_loss, tokens, seconds, evaluation, saved, .. }) =
                training.step()?
        {
            let state = match plan.is_policy {
                true => format!("loss {mean_loss:.4}, {:.1} examples/s", plan.batch_size as f64 / seconds),
                false => format!("loss {mean_loss:.4}, {:.0} tokens/s", tokens as f64 / seconds),
            };
            bar.set_message(format!("steps, {state}"));
            bar.inc(1);
            best.clone_from(&done.best);
            bar.suspend(|| {
                if saved && !self.json {
                    terminal::say(&format!("step {step}: {state}"));
                }
                evaluation.into_iter().for_each(|evaluation| terminal::say(&describe(step, evaluation)));
                if self.json { terminal::json_line(&done) } else { Ok(()) }
            })?;
        }
        Ok(())
    }

    fn introduce(&self, plan: &TrainPlan) -> [String; 3] {
        let TrainPlan {
            first_step,
            step,
            last_step,
            learning_rate,
            schedule,
            dropout,
            batch_size,
            optimizer,
            output,
            ..
        } = plan;
        let from = if step > first_step { format!("resuming {}", self.out.display()) } else { "starting".into() };
        let state = if plan.optimizer_restored {
            format!("{optimizer}'s state restored")
        } else {
            format!("a fresh {optimizer}")
        };
        let rows = if plan.packed { " packed rows" } else { "" };
        let [parameters, examples] = [plan.parameters, plan.examples].map(|count| HumanCount(count as u64));
        [
            format!("{from} at step {step} with {state}, to end at step {last_step} as {output}"),
            format!("learning rate {} ({schedule}), dropout {dropout}", *learning_rate as f32),
            format!(
                "{parameters} parameters to train, {examples} examples in batches of {batch_size}{rows}; about {} of memory",
                HumanBytes(plan.memory_bytes)
            ),
        ]
    }
}

fn describe(step: u64, Evaluation { mean_loss, token_accuracy, exact_match, .. }: Evaluation) -> String {
    if token_accuracy.is_nan() {
        return format!("step {step}: held-out loss {mean_loss:.4}");
    }
    let (tokens, answers) = (100.0 * token_accuracy, 100.0 * exact_match);
    format!("step {step}: held-out loss {mean_loss:.4}, {tokens:.1}% of tokens and {answers:.1}% of answers right")
}
