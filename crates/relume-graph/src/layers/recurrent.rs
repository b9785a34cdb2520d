//! RNN, GRU and LSTM, unrolled. Only the state's part of the gates is computed step by step.

use relume_compute::array::Operator::{Add, Multiply, Subtract};
use relume_formats::ncnn::Parameters;

use super::elementwise::{SIGMOID, TANH};
use super::projection::Projection;
use super::{Rule, choose};
use crate::Checked;
use crate::plan::{Plan, Value};

/// The weights of one direction, as matrices and rows.
struct Weights {
    input: Projection,
    bias: Value,
    state: Projection,
    projection: Option<Value>,
}

/// From a row of the input's part of the gates and the state to the next state: h, and for an LSTM also c.
type Cell = fn(&mut Plan, &Weights, Value, &[Value]) -> Checked<Vec<Value>>;

pub fn recurrent(kind: &str, p: &Parameters, bottoms: usize) -> Checked<Rule> {
    let backwards: &[bool] = choose(p, 2, &[&[false][..], &[true], &[false, true]])?;
    let (outputs, is_int8) = (p.count(0, 0)?, p.flag(8, false)?);
    let (cell, widths): (Cell, _) = match kind {
        "RNN" => (rnn, vec![outputs]),
        "GRU" => (gru, vec![outputs]),
        _ => (lstm, vec![outputs, p.count(3, outputs)?]),
    };
    let blobs = 1 + widths.len();
    Rule::new(if bottoms > 1 { blobs..=blobs } else { 1..=1 }, 1..=blobs, move |plan, bottoms, arrays| {
        let x = if bottoms[0].rank() == 1 { bottoms[0].raised(2) } else { bottoms[0] };
        let (arrays, scales) = arrays.split_at(arrays.len() - if is_int8 { 2 } else { 0 });
        let mut first = Vec::new();
        for (index, &width) in widths.iter().enumerate() {
            let shape = [backwards.len(), width];
            first.push(match bottoms.get(1 + index) {
                Some(&given) if given.width() == width && given.elements() == shape[0] * width => {
                    plan.reshape(given, &shape)?
                }
                Some(_) => return Err(format!("it wants a state of {shape:?}")),
                None => plan.scalar(0.0, 2).stretched(&shape),
            });
        }
        // For each direction, its outputs and then its last state.
        let mut results = Vec::new();
        for (direction, &is_backward) in backwards.iter().enumerate() {
            let own = |all: &Value| all.part(0, direction, backwards.len());
            let matrix = |all: &Value| own(all).viewed(&[own(all).elements() / all.width(), all.width()]);
            let bias = own(&arrays[1]).viewed(&[own(&arrays[1]).elements()]);
            let weights = Weights {
                input: Projection { matrix: matrix(&arrays[0]), scales: scales.first().map(own) },
                bias,
                state: Projection { matrix: matrix(&arrays[2]), scales: scales.get(1).map(own) },
                projection: arrays.get(3).map(matrix),
            };
            results.push(unroll(plan, cell, &weights, x, first.iter().map(own).collect(), is_backward)?);
        }
        let join =
            |top| plan.concatenate(&results.iter().map(|all| all[top]).collect::<Vec<_>>(), usize::from(top == 0));
        (0..blobs).map(join).collect()
    })
}

fn unroll(
    plan: &mut Plan,
    cell: Cell,
    weights: &Weights,
    x: Value,
    mut state: Vec<Value>,
    is_backward: bool,
) -> Checked<Vec<Value>> {
    let gates = weights.input.apply(plan, x, true, Some(weights.bias.sliced(0, 0..weights.input.matrix.shape()[0])))?;
    let (length, mut rows) = (x.shape()[0], Vec::new());
    for step in 0..length {
        let time = if is_backward { length - 1 - step } else { step };
        state = cell(plan, weights, gates.part(0, time, length), &state)?;
        rows.push(state[0]);
    }
    // A copy, because joining the rows uses them up.
    state[0] = plan.map(state[0], &[])?;
    if is_backward {
        rows.reverse();
    }
    Ok([vec![plan.concatenate(&rows, 0)?], state].concat())
}

fn rnn(plan: &mut Plan, weights: &Weights, input: Value, state: &[Value]) -> Checked<Vec<Value>> {
    let carried = weights.state.apply(plan, state[0], true, None)?;
    let sum = plan.combine(Add, carried, input)?;
    Ok(vec![plan.apply(sum, &[TANH])?])
}

fn gru(plan: &mut Plan, weights: &Weights, input: Value, state: &[Value]) -> Checked<Vec<Value>> {
    let (carried, width) = (weights.state.apply(plan, state[0], true, None)?, state[0].width());
    let gates = plan.combine(Add, input.sliced(1, 0..2 * width), carried.sliced(1, 0..2 * width))?;
    let gates = plan.apply(gates, &[SIGMOID])?;
    let (reset, update) = (gates.part(1, 0, 2), gates.part(1, 1, 2));

    let hidden_part = plan.combine(Add, carried.part(1, 2, 3), weights.bias.part(0, 3, 4).raised(2))?;
    let hidden_part = plan.combine(Multiply, reset, hidden_part)?;
    let candidate = plan.combine(Add, input.part(1, 2, 3), hidden_part)?;
    let candidate = plan.apply(candidate, &[TANH])?;
    let gap = plan.combine(Subtract, state[0], candidate)?;
    let kept = plan.combine(Multiply, update, gap)?;
    Ok(vec![plan.combine(Add, candidate, kept)?])
}

fn lstm(plan: &mut Plan, weights: &Weights, input: Value, state: &[Value]) -> Checked<Vec<Value>> {
    let carried = weights.state.apply(plan, state[0], true, None)?;
    let sums = plan.combine(Add, carried, input)?;
    let gates = plan.map(sums.sliced(1, 0..3 * state[1].width()), &[SIGMOID])?;
    let [input_gate, forget_gate, output_gate] = [0, 1, 2].map(|index| gates.part(1, index, 3));
    let candidate = plan.map(sums.part(1, 3, 4), &[TANH])?;

    let (kept, added) =
        (plan.combine(Multiply, forget_gate, state[1])?, plan.combine(Multiply, input_gate, candidate)?);
    let memory = plan.combine(Add, kept, added)?;
    let squashed = plan.map(memory, &[TANH])?;
    let hidden = plan.combine(Multiply, output_gate, squashed)?;
    Ok(vec![weights.projection.map_or(Ok(hidden), |projection| plan.linear(hidden, projection, None))?, memory])
}
