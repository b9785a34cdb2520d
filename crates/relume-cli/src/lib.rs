//! The `relume` command: a thin front over the library. It is a library itself so that the Python package can hold it.

// Everything is printed through `terminal`, which escapes it.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod arguments;
mod commands;
mod examples;
mod interrupt;
mod terminal;
mod wording;

use std::ffi::OsString;
use std::{io, panic};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::commands::{
    act, bench, chat, completions, convert, devices, diff, embed, eval, forward, init, inspect, run, score, train,
};
pub use crate::terminal::observer;

/// Opens a checkpoint exactly as its framework saved it, says what it is, and runs it fast.
#[derive(Parser)]
#[command(name = "relume", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Say what a checkpoint or a robot dataset is, and what is missing to use it
    Inspect(inspect::Args),
    /// Generate an answer to a prompt, or to each in a file
    Run(run::Args),
    /// Converse, with the model's chat template
    Chat(chat::Args),
    /// Give the log-likelihood and perplexity of a text
    Score(score::Args),
    /// Give a text's encoder or hidden-state vector
    Embed(embed::Args),
    /// Give a robot's next actions, from its cameras and an instruction
    Act(act::Args),
    /// Run one pass, with named tensors in and out
    Forward(forward::Args),
    /// Rewrite a model for another framework, with its config and tokenizer
    Convert(convert::Args),
    /// Compare two checkpoints, in any formats; exits with 1 if they differ
    Diff(diff::Args),
    /// Write a freshly initialised model from a config
    Init(init::Args),
    /// Train a language model, a LoRA adapter or a robot policy, or carry on a run
    Train(train::Args),
    /// Score answers against a file's targets, or a robot policy's actions against demonstrations
    Eval(eval::Args),
    /// Answer OpenAI's clients, or a robot, over HTTP and WebSocket
    #[cfg(feature = "serve")]
    Serve(commands::serve::Args),
    /// Time a model on this machine
    Bench(bench::Args),
    /// List the hub models in the cache
    #[cfg(feature = "hub")]
    #[command(alias = "ls")]
    List(commands::cache::List),
    /// Download a hub model, so that it runs offline
    #[cfg(feature = "hub")]
    Pull(commands::cache::Pull),
    /// Delete hub models from the cache
    #[cfg(feature = "hub")]
    Rm(commands::cache::Remove),
    /// List the processor and the GPUs that --device can name
    Devices(devices::Args),
    /// Print the script with which a shell completes commands and flags
    Completions(completions::Args),
}

/// Runs a command line, whose first word is the program's name, and returns the exit code.
///
/// It takes the process for its own: it may exit, and may handle signals and panics.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let print_panic = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        if !relume::is_panic_caught() {
            print_panic(info);
        }
    }));
    let mut code = 0;
    let matches = examples::add_to(Cli::command()).get_matches_from(arguments);
    let outcome = match Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command {
        Command::Inspect(args) => args.run(),
        Command::Run(args) => args.run(),
        Command::Chat(args) => args.run(),
        Command::Score(args) => args.run(),
        Command::Embed(args) => args.run(),
        Command::Act(args) => args.run(),
        Command::Forward(args) => args.run(),
        Command::Convert(args) => args.run(),
        Command::Diff(args) => args.run().map(|verdict| code = verdict),
        Command::Init(args) => args.run(),
        Command::Train(args) => args.run(),
        Command::Eval(args) => args.run(matches.subcommand_matches("eval").expect("it is this command")),
        #[cfg(feature = "serve")]
        Command::Serve(args) => args.run(),
        Command::Bench(args) => args.run(),
        #[cfg(feature = "hub")]
        Command::List(args) => args.run(),
        #[cfg(feature = "hub")]
        Command::Pull(args) => args.run(),
        #[cfg(feature = "hub")]
        Command::Rm(args) => args.run(),
        Command::Devices(args) => args.run(),
        Command::Completions(args) => args.run(),
    };
    match outcome {
        Ok(()) => code,
        // Whoever was reading has had enough, as `head` does.
        Err(error) if error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe) => 0,
        Err(error) => {
            terminal::say(&format!("error: {}", wording::sentence(&error)));
            if error.is::<arguments::UsageError>() { 2 } else { 1 }
        }
    }
}
