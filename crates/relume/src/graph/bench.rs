//! The time that a pass over a graph takes.

use std::time::Instant;

use super::inputs::in_order;
use super::{Interpreted, compile, out_of_memory};
use crate::bench::{Clock, milliseconds};
use crate::engine::Engine;
use crate::{LoadOptions, Result, Timings, message, setting};

impl Interpreted<'_> {
    pub fn bench(&self, options: &LoadOptions, clock: Clock<'_>) -> Result<Timings> {
        let (interpreter, cpu, given) = (self.interpreter()?, self.cpu(options)?, &clock.options.shapes);
        let names: Vec<_> = given.iter().map(|(name, _)| name.as_deref()).collect();
        let places = in_order(self.graph, interpreter.inputs(), &names).map_err(|cause| self.misuse(cause))?;
        let known = interpreter.inputs().iter().zip(places).map(|(input, place)| {
            let example = setting("shapes").to(format!("{}=3,224,224", input.blob));
            let shape = place.map(|place| given[place].1.clone()).or_else(|| input.layer.declared_shape());
            shape.or_else(|| input.is_cache.then(|| vec![0])).ok_or_else(|| {
                self.misuse(message!("{} suggests no shape; give one, as in {}", input.layer.title(), example))
            })
        });
        let shapes = known.collect::<Result<Vec<_>>>()?;
        let program = compile(self.plan(&interpreter, &shapes, false)?, cpu.clone(), options.quantize)?;
        let mut run = program.start().map_err(out_of_memory)?;
        let job = Vec::from_iter(shapes.iter().filter(|shape| !shape.contains(&0)).map(|shape| format!("{shape:?}")))
            .join(", ")
            + " in";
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
