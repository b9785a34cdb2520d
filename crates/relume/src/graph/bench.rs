//! The time that a pass over a graph takes.

use std::time::Instant;

use relume_graph::Interpreter;

use super::inputs::in_order;
use super::{compile, out_of_memory};
use crate::bench::{Clock, milliseconds};
use crate::engine::Engine;
use crate::{Checkpoint, Error, LoadOptions, Result, Timings};

impl Checkpoint {
    pub(crate) fn bench_graph(&self, options: &LoadOptions, clock: Clock<'_>) -> Result<Timings> {
        let (graph, interpreter) = self.interpreter()?;
        let cpu = self.graph_cpu(options)?;
        let given = in_order(graph, clock.options.shapes.clone()).map_err(|cause| Error::input(self.about(&cause)))?;
        let known = graph.inputs().zip(given).map(|(layer, shape)| {
            let lack =
                || format!("{} suggests no shape; give one, as in --shape {}=3,224,224", layer.title(), layer.tops[0]);
            shape.or_else(|| layer.declared_shape()).ok_or_else(|| Error::input(self.about(&lack())))
        });
        let shapes = known.collect::<Result<Vec<_>>>()?;
        let program = compile(self.plan(&interpreter, &shapes)?, cpu.clone(), options.quantization())?;
        let mut run = program.start().map_err(out_of_memory)?;
        let job = Vec::from_iter(shapes.iter().map(|shape| format!("{shape:?}"))).join(", ") + " in";
        let engine = Engine::Cpu(cpu);
        let loaded = clock.loaded(job, &engine);

        let mut random = oorandom::Rand32::new(0);
        (0..shapes.len()).for_each(|index| run.input(index).fill_with(|| random.rand_float()));
        let mut time = || {
            let start = Instant::now();
            run.execute();
            milliseconds(start)
        };
        time();
        let ([latency_ms], runs) = clock.medians(|| Ok([time()]))?;
        clock.finish(Timings { shapes, latency_ms, runs, ..loaded }, &engine, || Ok(time()))
    }

    pub(super) fn plan(&self, interpreter: &Interpreter<'_>, shapes: &[Vec<usize>]) -> Result<relume_graph::Plan> {
        interpreter.plan(shapes).map_err(|cause| Error::input(self.about(&cause)))
    }
}
