//! Answers that are read while they grow, and conversations.

use std::ops::ControlFlow;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use relume::{Completion, Delta, GenerateOptions, Logprob, ToolCallDelta};
use serde::Serialize;

use crate::failure::{Failure, Outcome};
use crate::model::{Model, Prompt};
use crate::work::{self, Cancellation, Notes, ProcessLocal, guarded, lock};
use crate::{json, options};

/// `(false, delta)`, or last `(true, completion)`, each as JSON.
type Piece = (bool, String);

#[derive(Serialize)]
struct Added<'a> {
    tokens: &'a [u32],
    text: &'a str,
    reasoning: &'a str,
    tool_calls: &'a [ToolCallDelta],
    logprobs: &'a [Logprob],
}

/// The end of a stream that the work writes to. It never waits for the reader.
struct Writer {
    pieces: Sender<Outcome<Piece>>,
    stop: Cancellation,
}

impl Writer {
    fn write(self, answer: impl FnOnce(&mut dyn FnMut(Delta<'_>) -> ControlFlow<()>) -> Outcome<Completion>) {
        let mut on_delta = |Delta { tokens, text, reasoning, tool_calls, logprobs, .. }: Delta<'_>| {
            let _ = self.pieces.send(Ok((false, json(&Added { tokens, text, reasoning, tool_calls, logprobs }))));
            ControlFlow::Continue(())
        };
        let _ = self.pieces.send(guarded(|| Ok((true, json(&answer(&mut on_delta)?)))));
    }
}

#[pyclass(frozen, module = "relume._native")]
pub struct Stream {
    pieces: ProcessLocal<Mutex<Receiver<Outcome<Piece>>>>,
    stop: Cancellation,
}

impl Stream {
    fn open() -> (Self, Writer) {
        let ((pieces, receiver), stop) = (channel(), Cancellation::default());
        (Self { pieces: ProcessLocal::new(Mutex::new(receiver)), stop: stop.clone() }, Writer { pieces, stop })
    }
}

#[pymethods]
impl Stream {
    #[new]
    fn new(model: &Model, prompt: &Bound<'_, PyAny>, is_chat: bool, options: &Bound<'_, PyDict>) -> PyResult<Self> {
        let (py, prompt, mut options) = (options.py(), Prompt::new(prompt)?, options::generate(options)?);
        let (ids, (stream, writer)) = (model.run(py, |model| prompt.ids(model))?, Self::open());
        let model = stream.stop.interruptible(model.language()?);
        options.chat = is_chat;
        work::spawn(move || writer.write(|on_delta| Ok(model.stream(&ids, &options, on_delta)?)))?;
        Ok(stream)
    }

    fn next(&self, py: Python<'_>) -> PyResult<Option<Piece>> {
        let busy = |_| Failure::input("another thread is reading this stream");
        let mut pieces = self.pieces.get()?.try_lock().map_err(busy)?;
        let piece = work::receive(py, &Notes::default(), &mut pieces).inspect_err(|_| self.close())?;
        Ok(piece.filter(|_| !self.stop.is_set()).transpose()?)
    }

    fn close(&self) {
        self.stop.set();
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.close();
    }
}

enum Turn {
    Send(String, Box<GenerateOptions>, Writer),
    Clear,
}

/// The library's conversation borrows its model, so it lives on a thread that takes the turns in order.
#[pyclass(frozen, module = "relume._native")]
pub struct Chat(ProcessLocal<Sender<Turn>>);

#[pymethods]
impl Chat {
    #[new]
    fn new(py: Python<'_>, model: &Model, system: Option<String>, options: &Bound<'_, PyDict>) -> PyResult<Self> {
        let variables = crate::constraints::conversation(PyList::empty(py).as_any(), options)?.chat_template_kwargs;
        let stop = Arc::new(Mutex::new(Cancellation::default()));
        let of_this_turn = stop.clone();
        let model_for_chat = model.language()?.interruptible(move || lock(&of_this_turn).is_set());
        let ((turns, queue), (started, mut start)) = (channel(), channel());
        work::spawn(move || {
            let mut chat = match guarded(|| Ok(model_for_chat.chat(system.as_deref())?)) {
                Ok(chat) => chat,
                Err(failure) => return drop(started.send(failure)),
            };
            chat.set_chat_template_kwargs(variables);
            drop(started);
            for turn in queue {
                match turn {
                    Turn::Clear => chat.clear(),
                    Turn::Send(text, options, writer) => {
                        *lock(&stop) = writer.stop.clone();
                        writer.write(|on_delta| Ok(chat.send(&text, &options, on_delta)?));
                    }
                }
            }
        })?;
        work::receive(py, &model.notes, &mut start)?
            .map_or(Ok(Self(ProcessLocal::new(turns))), |failure| Err(failure.into()))
    }

    fn send(&self, text: String, options: &Bound<'_, PyDict>) -> PyResult<Stream> {
        let (stream, writer) = Stream::open();
        self.take(Turn::Send(text, Box::new(options::generate(options)?), writer))?;
        Ok(stream)
    }

    fn clear(&self) -> PyResult<()> {
        Ok(self.take(Turn::Clear)?)
    }
}

impl Chat {
    fn take(&self, turn: Turn) -> Outcome<()> {
        self.0.get()?.send(turn).map_err(|_| Failure::new("InternalError", "the conversation's thread has ended"))
    }
}
