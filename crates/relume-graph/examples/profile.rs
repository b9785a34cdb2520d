//! Times each step of a graph: `profile X.param THREADS 3,224,224 [the next input's shape …]`.

use std::error::Error;
use std::sync::Arc;

use relume_compute::{Cpu, CpuOptions};
use relume_graph::Interpreter;

const RUNS: usize = 15;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [path, threads, shapes @ ..] = &arguments[..] else { return Err("give a graph, threads and shapes".into()) };
    let shapes = shapes.iter().map(|shape| shape.split(',').map(str::parse).collect());
    let shapes: Vec<Vec<usize>> = shapes.collect::<Result<_, _>>()?;
    let isa = std::env::var("RELUME_ISA").ok().map(|name| name.parse()).transpose()?;
    let cpu = Cpu::new(CpuOptions { threads: Some(threads.parse()?), isa, exact: false })?;

    let checkpoint = relume_formats::open(path.as_ref(), &Default::default())?;
    let interpreter = Interpreter::new(&checkpoint).map_err(|problems| problems.join("; "))?;
    let program = interpreter.plan(&shapes)?.compile(Arc::new(cpu), None)?;
    let mut run = program.start()?;
    for input in 0..shapes.len() {
        run.input(input).iter_mut().zip(0..).for_each(|(value, index)| *value = (index * 37 % 101) as f32 / 101.0);
    }

    let samples: Vec<_> = (0..RUNS).map(|_| run.execute_timed()).collect();
    let mut total = 0.0;
    for (index, step) in program.steps().enumerate() {
        let least = samples.iter().map(|times| 1e6 * times[index].as_secs_f64()).fold(f64::MAX, f64::min);
        println!("{least:9.1} µs  {step}");
        total += least;
    }
    println!("{total:9.1} µs  in all, with {} bytes of working memory", program.working_bytes());
    Ok(())
}
