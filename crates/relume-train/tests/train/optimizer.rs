//! Adafactor's options, against the formulas in f64. Its defaults are held against T5X by the command's tests.

use crate::support::*;

#[derive(Clone, Copy)]
struct Options {
    least_factored: usize,
    clipping: f64,
    scale: (f64, f64),
    beta1: f64,
    weight_decay: f64,
    global_norm: f64,
    decay_rate: f64,
}

const DEFAULT: Options = Options {
    least_factored: 128,
    clipping: 1.0,
    scale: (1e-3, f64::MAX),
    beta1: 0.0,
    weight_decay: 0.0,
    global_norm: f64::MAX,
    decay_rate: 0.8,
};

/// The running mean of every square is kept. Its means over rows and columns are the factored ones.
fn update(o: Options, t: f64, columns: usize, g: &[f64], p: &mut [f64], v: &mut [f64], m: &mut [f64]) {
    let (beta, rows) = (1.0 - (t + 1.0).powf(-o.decay_rate), p.len() / columns);
    v.iter_mut().zip(g).for_each(|(v, g)| *v = beta * *v + (1.0 - beta) * (g * g + 1e-30));
    let of_rows: Vec<f64> = v.chunks(columns).map(|row| row.iter().sum()).collect();
    let of_columns: Vec<f64> = (0..columns).map(|column| v[column..].iter().step_by(columns).sum()).collect();
    let total: f64 = of_rows.iter().sum();
    let second = |at: usize| match rows.min(columns) >= o.least_factored {
        true => of_rows[at / columns] * of_columns[at % columns] / total,
        false => v[at],
    };
    let u: Vec<_> = g.iter().enumerate().map(|(at, g)| g / second(at).sqrt()).collect();
    let rms = |x: &[f64]| (x.iter().map(|x| x * x).sum::<f64>() / x.len() as f64).sqrt();
    let size = 0.01 * rms(p).clamp(o.scale.0, o.scale.1) / (rms(&u) / o.clipping).max(1.0);
    for ((p, m), u) in p.iter_mut().zip(m).zip(u) {
        *m = o.beta1 * *m + (1.0 - o.beta1) * size * u;
        *p = (1.0 - o.weight_decay) * *p - *m;
    }
}

#[test]
fn each_option_does_what_its_formula_says() {
    let cases = [
        ("decay_rate = 0.5", Options { decay_rate: 0.5, ..DEFAULT }),
        ("factored = False", Options { least_factored: usize::MAX, ..DEFAULT }),
        ("min_dim_size_to_factor = 24", Options { least_factored: 24, ..DEFAULT }),
        ("clipping_threshold = None", Options { clipping: f64::MAX, ..DEFAULT }),
        ("clipping_threshold = 0.5", Options { clipping: 0.5, ..DEFAULT }),
        ("multiply_by_parameter_scale = False", Options { scale: (1.0, 1.0), ..DEFAULT }),
        ("max_parameter_scale = 0.01", Options { scale: (1e-3, 0.01), ..DEFAULT }),
        ("epsilon2 = 0.5", Options { scale: (0.5, f64::MAX), ..DEFAULT }),
        ("beta1 = 0.9", Options { beta1: 0.9, ..DEFAULT }),
        ("weight_decay_rate = 0.01", Options { weight_decay: 0.01, ..DEFAULT }),
        ("global_norm_clip_threshold = 1.0", Options { global_norm: 1.0, ..DEFAULT }),
    ];
    let (model, batch) = (open("t5-train-v11", &[]), batch(&[(9, 4), (6, 12), (20, 30)]));
    let rate = "create_learning_rate_scheduler:\n  factors = 'constant'\n  base_learning_rate = 0.01";
    for (option, options) in cases {
        let mut state = trainer(&model, &format!("{rate}\nAdafactor.step_offset = 7\nAdafactor.{option}"));
        let mut tracked =
            [("head", 160), ("embedding", 128), ("encoder.0.attention.query", 24)].map(|(name, columns)| {
                let (_, range) =
                    state.trainer.layout.masters.iter().find(|(own, _)| own.name == name).cloned().unwrap();
                (name, columns, vec![0.0; range.len()], vec![0.0; range.len()], range)
            });
        for step in 0..3 {
            let (_, all) = gradients(&mut state, &batch, step..step + 1);
            let clip = (options.global_norm / norm(all.iter().copied())).min(1.0);
            let before = state.trainer.weights.to_vec();
            state.apply().unwrap();
            assert!(state.trainer.gradients.iter().all(|&gradient| gradient == 0.0));
            let after = state.trainer.weights.to_vec();
            for (name, columns, v, m, range) in &mut tracked {
                let g: Vec<_> = all[range.clone()].iter().map(|&g| f64::from(g) * clip).collect();
                let mut p: Vec<_> = before[range.clone()].iter().copied().map(f64::from).collect();
                update(options, step as f64, *columns, &g, &mut p, v, m);
                let expected: Vec<_> =
                    p.iter().zip(range.clone()).map(|(p, at)| (p - f64::from(before[at])) as f32).collect();
                let got: Vec<_> = range.clone().map(|at| after[at] - before[at]).collect();
                assert_near(&got, &expected, 1e-3, &format!("with {option}, step {step} of {name}"));
            }
        }
    }
}
