use std::io::{IsTerminal, stdin};
use std::ops::ControlFlow;

use anyhow::{Result, bail};
use relume::{Chat, ErrorKind, FinishReason, GenerateOptions, Model, TokenizerUse};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use super::until_failure;
use crate::arguments::{Runtime, Sampling, Speculation, TemplateKwargs, UsageError, template_kwargs};
use crate::{interrupt, terminal};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    runtime: Runtime,
    #[command(flatten)]
    speculation: Speculation,
    /// A system message to start with
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Variables of the chat template, such as '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", value_parser = template_kwargs)]
    chat_template_kwargs: Option<TemplateKwargs>,
    #[command(flatten)]
    sampling: Sampling,
}

const HELP: &str =
    "Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves. End a line with \\ to go on.";

impl Args {
    pub fn run(mut self) -> Result<()> {
        self.runtime.is_lasting = true;
        let options = self.sampling.options(|options| options.max_tokens = usize::MAX)?;
        if options.n_best > 1 {
            bail!(UsageError("a chat goes on with one answer; --n-best is for `relume run`".into()));
        }
        let model = self.speculation.apply(self.runtime.load(TokenizerUse::Required)?, &self.runtime)?;
        let mut chat = model.chat(self.system.as_deref())?;
        model.check_options(&options)?;
        chat.set_chat_template_kwargs(self.chat_template_kwargs.take().unwrap_or_default());
        if !chat.has_template() {
            terminal::note("this model has no chat template, so turns are written as `User:` and `Assistant:` lines");
        }
        let (mut editor, is_interactive) = (DefaultEditor::new()?, stdin().is_terminal());
        if is_interactive {
            interrupt::catch_ctrl_c();
            terminal::say(HELP);
        }
        while let Some(message) = read_message(&mut editor, is_interactive)? {
            match message.trim() {
                "" => {}
                "/exit" | "/quit" => break,
                "/clear" => chat.clear(),
                "/help" => terminal::say(HELP),
                _ => answer(&model, &mut chat, &message, &options, is_interactive)?,
            }
        }
        Ok(())
    }
}

/// `None` at the end of the input.
fn read_message(editor: &mut DefaultEditor, is_interactive: bool) -> Result<Option<String>> {
    let mut message = String::new();
    loop {
        let prompt = if message.is_empty() { "> " } else { ". " };
        match editor.readline(if is_interactive { prompt } else { "" }) {
            Ok(line) => match line.strip_suffix('\\') {
                Some(unfinished) => message.extend([unfinished, "\n"]),
                None => {
                    message.push_str(&line);
                    editor.add_history_entry(&message)?;
                    return Ok(Some(message));
                }
            },
            Err(ReadlineError::Interrupted) => message.clear(),
            Err(ReadlineError::Eof) => return Ok(None),
            Err(error) => return Err(error.into()),
        }
    }
}

fn answer(
    model: &Model,
    chat: &mut Chat<'_>,
    message: &str,
    options: &GenerateOptions,
    is_interactive: bool,
) -> Result<()> {
    interrupt::clear();
    let (mut written, mut reply) = (Ok(()), terminal::Reply::default());
    let outcome = chat.send(message, options, |delta| {
        until_failure(&mut written, reply.show(&delta))?;
        if interrupt::is_requested() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    reply.end_reasoning();
    written?;
    match outcome {
        Ok(completion) => {
            terminal::line(if is_interactive { "\n" } else { "" })?;
            let is_cut =
                completion.finish_reason == FinishReason::Length && completion.tokens.len() < options.max_tokens;
            if is_cut && model.fills_context(&completion) {
                terminal::note("the context is full, so the answer stops here; /clear starts afresh");
            } else if is_cut {
                terminal::note("the answer stops at the model's own limit; --max-tokens allows more");
            } else if completion.finish_reason == FinishReason::Length && options.constraint.is_some() {
                terminal::note("the answer stops before its constraint is met; --max-tokens allows more");
            }
        }
        Err(error) if is_interactive && error.kind() == ErrorKind::ContextFull => {
            terminal::note(format!("{error}; /clear starts afresh"));
        }
        Err(error) => return Err(error.into()),
    }
    Ok(())
}
