//! T5X's Adafactor.

use relume_compute::learn::{Factors, Learner};
use relume_models::training::Master;
use serde::{Deserialize, Serialize};

use super::{Factoring, Moments, Optimizer, Update};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Adafactor {
    /// The shorter side from which a matrix is factored, if any is.
    pub min_dim_size_to_factor: Option<usize>,
    pub momentum: Option<f32>,
    pub step_offset: f64,
    pub decay_rate: f64,
    pub multiply_by_parameter_scale: bool,
    pub max_parameter_scale: Option<f64>,
    pub epsilon1: f32,
    pub epsilon2: f64,
    pub clipping_threshold: Option<f64>,
    /// T5X's own: of every parameter, and not scaled by the rate.
    pub weight_decay: f32,
}

impl Default for Adafactor {
    fn default() -> Self {
        Self {
            min_dim_size_to_factor: Some(128),
            momentum: None,
            step_offset: 0.0,
            decay_rate: 0.8,
            multiply_by_parameter_scale: true,
            max_parameter_scale: None,
            epsilon1: 1e-30,
            epsilon2: 1e-3,
            clipping_threshold: Some(1.0),
            weight_decay: 0.0,
        }
    }
}

impl Optimizer for Adafactor {
    fn name(&self) -> &'static str {
        "Adafactor"
    }

    fn factoring(&self, master: &Master) -> Factoring {
        let is_large = self.min_dim_size_to_factor.is_some_and(|least| master.rows.min(master.columns) >= least);
        Factoring::new(is_large, master.rows <= master.columns)
    }

    fn has_momentum(&self) -> bool {
        self.momentum.is_some()
    }

    fn update(&self, learner: &mut Learner, update: Update<'_>) -> bool {
        let Update { step, rate, columns, gradients: g, weights: p, moments } = update;
        let Moments { m, v, v_row, v_col, factoring } = moments;
        let beta = (1.0 - (step as f64 - self.step_offset + 1.0).powf(-self.decay_rate)) as f32;
        let (mut row_factors, mut column_factors) = (vec![1.0; p.len() / columns], vec![1.0; columns]);
        let mut is_finite = true;
        let mut track = |v: &mut f32, square: f32| {
            *v = beta * *v + (1.0 - beta) * square;
            is_finite &= v.is_finite();
            v.sqrt().recip()
        };
        match factoring {
            Factoring::Whole => g.iter_mut().zip(v).for_each(|(g, v)| *g *= track(v, *g * *g + self.epsilon1)),
            Factoring::RowsLead | Factoring::ColumnsLead => {
                let rows_lead = factoring == Factoring::RowsLead;
                let (rows, columns) = if rows_lead { (v_row, v_col) } else { (v_col, v_row) };
                learner.sum_squares(g, self.epsilon1, &mut row_factors, &mut column_factors);
                let (width, height) = (columns.len() as f32, rows.len() as f32);
                row_factors.iter_mut().zip(&mut *rows).for_each(|(sum, v)| *sum = track(v, *sum / width));
                column_factors.iter_mut().zip(&mut *columns).for_each(|(sum, v)| *sum = track(v, *sum / height));
                // The two inverse roots stay apart: their radicands can both be near 1e-30.
                let (v_row, factors) =
                    if rows_lead { (&*rows, &mut row_factors) } else { (&*columns, &mut column_factors) };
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
        match self.momentum {
            Some(beta1) => {
                learner.spend(g, factors, beta1, (1.0 - beta1) * size, m);
                p.iter_mut().zip(m).for_each(|(p, m)| *p = keep * *p - *m);
            }
            None => learner.spend(g, factors, keep, -size, p),
        }
        is_finite && size.is_finite()
    }
}
