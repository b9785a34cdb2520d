//! The time that a pass over a graph takes.

use std::time::{Duration, Instant};

use relume_graph::Interpreter;
use serde::Serialize;

use super::inputs::in_order;
use super::{compile, out_of_memory};
use crate::bench::{median, repeat};
use crate::{Checkpoint, Error, LoadOptions, Result};

/// Unless told how often, a pass is repeated for about this long, and at most so many times.
const BUDGET: (Duration, usize) = (Duration::from_secs(3), 1000);

/// How long a graph takes.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GraphTimings {
    /// The shape of each input.
    pub shapes: Vec<Vec<usize>>,
    /// Planning for those shapes, and reading and packing the weights.
    pub load_ms: f64,
    /// The median of the passes.
    pub latency_ms: f64,
    /// How many were timed.
    pub runs: usize,
    /// The threads used.
    pub threads: usize,
    /// The instruction set used.
    pub isa: String,
}

impl Checkpoint {
    /// Times a [plain graph](Self::is_plain_graph) on made-up values, after a warm-up: `runs` times, or for about
    /// three seconds. An input that is not among `shapes` has the one that the graph suggests.
    pub fn bench_graph(
        &self,
        shapes: &[(Option<String>, Vec<usize>)],
        runs: Option<usize>,
        options: &LoadOptions,
    ) -> Result<GraphTimings> {
        if runs == Some(0) {
            return Err(Error::input("the runs must be at least 1"));
        }
        let start = Instant::now();
        let (graph, interpreter) = self.interpreter()?;
        let given = in_order(graph, shapes.to_vec()).map_err(|cause| Error::input(self.about(&cause)))?;
        let known = graph.inputs().zip(given).map(|(layer, shape)| {
            let lack =
                || format!("{} suggests no shape; give one, as in --shape {}=3,224,224", layer.title(), layer.tops[0]);
            shape.or_else(|| layer.declared_shape()).ok_or_else(|| Error::input(self.about(&lack())))
        });
        let shapes = known.collect::<Result<Vec<_>>>()?;
        let cpu = self.graph_cpu(options)?;
        let program = compile(self.plan(&interpreter, &shapes)?, cpu.clone(), options.quantization())?;
        let mut run = program.start().map_err(out_of_memory)?;
        let load_ms = 1e3 * start.elapsed().as_secs_f64();

        let mut random = oorandom::Rand32::new(0);
        (0..shapes.len()).for_each(|index| run.input(index).fill_with(|| random.rand_float()));
        run.execute();
        let samples = repeat(runs, BUDGET, |_| {
            let start = Instant::now();
            run.execute();
            Ok(1e3 * start.elapsed().as_secs_f64())
        })?;
        let (runs, threads, isa) = (samples.len(), cpu.threads(), cpu.isa().to_string());
        Ok(GraphTimings { shapes, load_ms, latency_ms: median(samples), runs, threads, isa })
    }

    pub(super) fn plan(&self, interpreter: &Interpreter<'_>, shapes: &[Vec<usize>]) -> Result<relume_graph::Plan> {
        interpreter.plan(shapes).map_err(|cause| Error::input(self.about(&cause)))
    }
}
