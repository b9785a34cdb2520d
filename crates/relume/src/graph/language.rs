//! A graph from a `token` and `state_N_in` blobs to `logits` and `state_N_out`, run a token at a time.

use relume_compute::{Error, Result};
use relume_formats::ncnn::Graph;
use relume_graph::{Interpreter, Plan, Program, Run};
use relume_models::{Cancellation, Facts, Feed, Kind, LanguageModel, Output, Sequence, Session};

/// The state does not grow, so nothing limits the context but this: an id is passed as an f32.
const EXACT_IN_F32: usize = 1 << 24;

/// The places of a language model's blobs among its graph's inputs and outputs.
pub struct Wiring {
    token: usize,
    logits: usize,
    /// Each input, and the output that it is fed from.
    states: Vec<(usize, usize)>,
}

impl Wiring {
    pub fn of(graph: &Graph) -> Option<Self> {
        let (inputs, outputs) = (graph.input_blobs().map(|(_, blob)| blob).collect::<Vec<_>>(), graph.outputs());
        let place = |blobs: &[&str], name: &str| blobs.iter().position(|&blob| blob == name);
        let (token, logits) = (place(&inputs, "token")?, place(&outputs, "logits")?);
        let state = |input: usize| {
            let number = inputs[input].strip_prefix("state_")?.strip_suffix("_in")?;
            Some((input, place(&outputs, &format!("state_{number}_out"))?))
        };
        let states: Vec<_> = (0..inputs.len()).filter(|&input| input != token).map(state).collect::<Option<_>>()?;
        (!states.is_empty()).then_some(Self { token, logits, states })
    }

    /// A state may come out in another shape than it is declared with, and goes back in as it came out.
    pub fn plan(&self, interpreter: &Interpreter<'_>) -> std::result::Result<Plan, String> {
        let inputs: Vec<_> = interpreter.inputs().iter().map(|input| input.layer).collect();
        let mut shapes = vec![vec![1]; inputs.len()];
        for &(input, _) in &self.states {
            let lack = || format!("{} does not give the shape of its state", inputs[input].title());
            shapes[input] = inputs[input].declared_shape().ok_or_else(lack)?;
        }
        let first = interpreter.plan(&shapes)?.output_shapes();
        let misfit = |input: usize, given: &[usize], made: &[usize]| {
            format!("{} takes a state of {given:?}, but the next one comes out as {made:?}", inputs[input].title())
        };
        for &(input, output) in &self.states {
            if shapes[input].iter().product::<usize>() != first[output].iter().product::<usize>() {
                return Err(misfit(input, &shapes[input], &first[output]));
            }
            shapes[input].clone_from(&first[output]);
        }
        let plan = interpreter.plan(&shapes)?;
        let made = plan.output_shapes();
        match self.states.iter().find(|&&(input, output)| shapes[input] != made[output]) {
            Some(&(input, output)) => Err(misfit(input, &shapes[input], &made[output])),
            None => Ok(plan),
        }
    }

    /// `shapes` are those of the outputs.
    pub fn bind(self, program: Program, shapes: &[Vec<usize>], end_tokens: Vec<u32>) -> impl LanguageModel + use<> {
        let size = |output: usize| shapes[output].iter().product::<usize>();
        let (vocabulary, context) = (size(self.logits).min(EXACT_IN_F32), EXACT_IN_F32);
        let facts = Facts { kind: Kind::Decoder, vocabulary, width: 0, context, end_tokens, float_matrices: 0 };
        let state_size = self.states.iter().map(|&(_, output)| size(output)).sum();
        GraphModel { program, wiring: self, state_size, facts }
    }
}

struct GraphModel {
    program: Program,
    wiring: Wiring,
    state_size: usize,
    facts: Facts,
}

impl LanguageModel for GraphModel {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn session(&self, cancellation: Cancellation) -> Box<dyn Session + '_> {
        Box::new(GraphSession { model: self, cancellation, run: None, slots: Vec::new() })
    }
}

struct GraphSession<'m> {
    model: &'m GraphModel,
    cancellation: Cancellation,
    /// Made at the first step, which can fail.
    run: Option<Run<'m>>,
    slots: Vec<Slot>,
}

struct Slot {
    /// The tokens that it was fed. `None` while it is free.
    length: Option<usize>,
    /// Its blobs, end to end.
    state: Vec<f32>,
}

impl GraphSession<'_> {
    fn take_slot(&mut self) -> Result<usize> {
        let index = self.slots.iter().position(|slot| slot.length.is_none()).unwrap_or(self.slots.len());
        if index == self.slots.len() {
            let (mut state, size) = (Vec::new(), self.model.state_size);
            state.try_reserve_exact(size).map_err(|_| Error::OutOfMemory(4 * size))?;
            state.resize(size, 0.0);
            self.slots.push(Slot { length: None, state });
        }
        self.rewind(Sequence(index), 0);
        Ok(index)
    }

    /// Feeds a token, and returns the logits.
    fn advance(&mut self, slot: usize, token: u32) -> Result<&[f32]> {
        let (GraphModel { program, wiring, facts, .. }, slot) = (self.model, &mut self.slots[slot]);
        let run = match &mut self.run {
            Some(run) => run,
            none => none.insert(program.start()?),
        };
        run.input(wiring.token)[0] = token as f32;
        let mut rest = &slot.state[..];
        for &(input, _) in &wiring.states {
            let blob = run.input(input);
            blob.copy_from_slice(rest.split_off(..blob.len()).expect("the state holds every blob"));
        }
        run.execute();
        slot.state.clear();
        wiring.states.iter().for_each(|&(_, output)| slot.state.extend_from_slice(run.output(output)));
        slot.length = slot.length.map(|length| length + 1);
        let logits = &run.output(wiring.logits)[..facts.vocabulary];
        if logits.iter().all(|logit| logit.is_finite()) { Ok(logits) } else { Err(Error::NotFinite) }
    }
}

impl Session for GraphSession<'_> {
    fn open(&mut self, _: usize, _: usize) -> Result<Sequence> {
        self.take_slot().map(Sequence)
    }

    fn step(&mut self, feeds: &[Feed], mut tokens: &[u32], mut output: Output<'_>) -> Result<()> {
        for feed in feeds {
            for (&token, count) in tokens.split_off(..feed.tokens).expect("the feeds share the tokens").iter().zip(1..)
            {
                self.cancellation.check()?;
                let logits = self.advance(feed.sequence.0, token)?;
                match &mut output {
                    _ if count + feed.outputs <= feed.tokens => {}
                    Output::Logits(take) => take(logits),
                    Output::Argmax(ids) => {
                        let first_best = |best: usize, id: usize| if logits[id] > logits[best] { id } else { best };
                        ids.push((1..logits.len()).fold(0, first_best) as u32);
                    }
                }
            }
        }
        Ok(())
    }

    fn fork(&mut self, sequence: Sequence, _: usize) -> Result<Sequence> {
        let index = self.take_slot()?;
        let [from, to] = self.slots.get_disjoint_mut([sequence.0, index]).expect("a live slot is not opened again");
        to.length = from.length;
        to.state.copy_from_slice(&from.state);
        Ok(Sequence(index))
    }

    fn rewind(&mut self, sequence: Sequence, tokens: usize) -> usize {
        let slot = &mut self.slots[sequence.0];
        let kept = slot.length.filter(|&length| length <= tokens).unwrap_or(0);
        if kept == 0 {
            slot.state.fill(0.0);
        }
        *slot.length.insert(kept)
    }

    fn is_recurrent(&self) -> bool {
        true
    }

    fn end(&mut self, sequence: Sequence) {
        self.slots[sequence.0].length = None;
    }

    fn hidden_states(&mut self, _: &[&[u32]]) -> Result<Vec<f32>> {
        Err(Error::Unavailable("an interpreted graph does not say which blob is its hidden state".into()))
    }
}
