//! The time that a pass over a graph takes.

use std::time::Instant;

use super::inputs::in_order;
use super::{Interpreted, compile, out_of_memory};
use crate::bench::{Clock, milliseconds};
use crate::engine::Engine;
use crate::{LoadOptions, Result, Timings, message, setting};

impl Interpreted<'_> {
    pub fn bench(&self, options: &LoadOptions, clock: Clock<'_>) -> Result<Timings> {
        self.interpreter()?;
        let (graph, cpu) = (self.graph, self.cpu(options)?);
        let given = in_order(graph, clock.options.shapes.clone()).map_err(|cause| self.misuse(cause))?;
        let known = graph.inputs().zip(given).map(|(layer, shape)| {
            let example = setting("shapes").to(format!("{}=3,224,224", layer.tops[0]));
            shape.or_else(|| layer.declared_shape()).ok_or_else(|| {
                self.misuse(message!("{} suggests no shape; give one, as in {}", layer.title(), example))
            })
        });
        let shapes = known.collect::<Result<Vec<_>>>()?;
        let program = compile(self.plan(&shapes)?, cpu.clone(), options.quantize)?;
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
}
