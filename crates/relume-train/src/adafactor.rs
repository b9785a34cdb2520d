//! T5X's Adafactor.

use relume_compute::learn::{Factors, Learner};
use relume_diagnostic::{Result, message, setting};

use crate::moments::{Moment, SecondMoment};
use crate::recipe::Bindings;

const CLASS: &str = "Adafactor";

#[derive(Clone, Debug)]
pub struct Adafactor {
    /// The shorter side from which a matrix is factored, if any is.
    pub min_dim_size_to_factor: Option<usize>,
    pub momentum: Option<f32>,
    pub step_offset: f64,
    decay_rate: f64,
    multiply_by_parameter_scale: bool,
    max_parameter_scale: Option<f64>,
    epsilon1: f32,
    epsilon2: f64,
    clipping_threshold: Option<f64>,
    weight_decay: f32,
    pub global_norm_clip: Option<f64>,
}

impl Adafactor {
    pub fn read(gin: &Bindings<'_>) -> Result<Self> {
        gin.require("EncoderDecoderModel.optimizer_def", &[CLASS])
            .map_err(|fault| message!("{fault}, or start Adafactor afresh with {}", setting("reset_optimizer")))?;
        gin.require("Adafactor.logical_factor_rules", &["standard_logical_factor_rules"])?;
        gin.require("Adafactor.dtype_momentum", &["float32"])?;
        let options = [
            "beta1",
            "clipping_threshold",
            "decay_rate",
            "dtype_momentum",
            "epsilon1",
            "epsilon2",
            "factored",
            "global_norm_clip_threshold",
            "learning_rate",
            "logical_factor_rules",
            "max_parameter_scale",
            "min_dim_size_to_factor",
            "multiply_by_parameter_scale",
            "step_offset",
            "weight_decay_rate",
        ];
        gin.refuse_others(CLASS, &options)?;
        let positive = |name| gin.number(name, f64::from(f32::MIN_POSITIVE)..f64::from(f32::MAX));
        let min_dim_size_to_factor = gin.count("Adafactor.min_dim_size_to_factor", 0..usize::MAX)?.unwrap_or(128);
        let clipping = "Adafactor.clipping_threshold";
        Ok(Self {
            min_dim_size_to_factor: gin.flag("Adafactor.factored")?.unwrap_or(true).then_some(min_dim_size_to_factor),
            momentum: gin.number("Adafactor.beta1", 0.0..1.0)?.map(|beta| beta as f32),
            step_offset: gin.number("Adafactor.step_offset", f64::MIN..f64::MAX)?.unwrap_or(0.0),
            decay_rate: gin.number("Adafactor.decay_rate", 0.0..f64::MAX)?.unwrap_or(0.8),
            multiply_by_parameter_scale: gin.flag("Adafactor.multiply_by_parameter_scale")?.unwrap_or(true),
            max_parameter_scale: positive("Adafactor.max_parameter_scale")?,
            epsilon1: positive("Adafactor.epsilon1")?.unwrap_or(1e-30) as f32,
            epsilon2: gin.number("Adafactor.epsilon2", 0.0..f64::MAX)?.unwrap_or(1e-3),
            clipping_threshold: if gin.get(clipping).is_some() { positive(clipping)? } else { Some(1.0) },
            weight_decay: gin.number("Adafactor.weight_decay_rate", 0.0..1.0)?.unwrap_or(0.0) as f32,
            global_norm_clip: positive("Adafactor.global_norm_clip_threshold")?,
        })
    }

    /// Updates one parameter `p`, of `columns`, and leaves its gradient `g` as zeros. Returns whether all was finite.
    pub fn update(
        &self,
        learner: &mut Learner,
        (step, rate): (u64, f64),
        moment: &mut Moment,
        columns: usize,
        g: &mut [f32],
        p: &mut [f32],
    ) -> bool {
        let beta = (1.0 - (step as f64 - self.step_offset + 1.0).powf(-self.decay_rate)) as f32;
        let (mut row_factors, mut column_factors) = (vec![1.0; p.len() / columns], vec![1.0; columns]);
        let mut is_finite = true;
        let mut track = |v: &mut f32, square: f32| {
            *v = beta * *v + (1.0 - beta) * square;
            is_finite &= v.is_finite();
            v.sqrt().recip()
        };
        match &mut moment.second {
            SecondMoment::Whole(v) => g.iter_mut().zip(v).for_each(|(g, v)| *g *= track(v, *g * *g + self.epsilon1)),
            SecondMoment::Factored { rows, columns, rows_lead } => {
                learner.sum_squares(g, self.epsilon1, &mut row_factors, &mut column_factors);
                let (width, height) = (columns.len() as f32, rows.len() as f32);
                row_factors.iter_mut().zip(&mut *rows).for_each(|(sum, v)| *sum = track(v, *sum / width));
                column_factors.iter_mut().zip(&mut *columns).for_each(|(sum, v)| *sum = track(v, *sum / height));
                // The two inverse roots stay apart: their radicands can both be near 1e-30.
                let (v_row, factors) =
                    if *rows_lead { (&*rows, &mut row_factors) } else { (&*columns, &mut column_factors) };
                let mean = v_row.iter().copied().map(f64::from).sum::<f64>() / v_row.len() as f64;
                factors.iter_mut().for_each(|factor| *factor *= mean.sqrt() as f32);
            }
        }

        let factors = Factors { rows: &row_factors, columns: &column_factors };
        let rms = |x: &[f32], factors| (learner.square_norm(x, columns, factors) / x.len() as f64).sqrt();
        let mut size = rate;
        if let Some(threshold) = self.clipping_threshold {
            size /= (rms(g, Some(factors)) / threshold).max(1.0);
        }
        if self.multiply_by_parameter_scale {
            size *= rms(p, None).max(self.epsilon2).min(self.max_parameter_scale.unwrap_or(f64::INFINITY));
        }
        let (size, keep) = (size as f32, 1.0 - self.weight_decay);
        match self.momentum.zip(moment.first.as_mut()) {
            Some((beta1, m)) => {
                learner.spend(g, factors, beta1, (1.0 - beta1) * size, m);
                p.iter_mut().zip(m).for_each(|(p, m)| *p = keep * *p - *m);
            }
            None => learner.spend(g, factors, keep, -size, p),
        }
        is_finite && size.is_finite()
    }
}
