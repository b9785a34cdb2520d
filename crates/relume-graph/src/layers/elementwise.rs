//! Functions of one value and of two.

use relume_compute::Activation;
use relume_compute::array::Function::{self, Affine, Clamp, Exp, HardSwish, Leaky, Mish, Square};
use relume_compute::array::Operator;
use relume_formats::ncnn::Parameters;

use super::{Rule, axes, choose};
use crate::Checked;
use crate::plan::Value;

const RELU: Function = Clamp(0.0, f32::INFINITY);
pub const SIGMOID: Function = Function::Activation(Activation::Sigmoid);
pub const TANH: Function = Function::Activation(Activation::Tanh);
pub const ABS: Function = Leaky(-1.0);
pub const SQRT: Function = Function::Scalar(|x, _| x.sqrt(), 0.0);
pub const LN: Function = Function::Scalar(|x, _| x.ln(), 0.0);

macro_rules! scalar {
    ($function:expr) => {
        Function::Scalar(|x, _| $function(x), 0.0)
    };
}

#[rustfmt::skip]
const UNARY: [Function; 28] = [
    ABS, Affine(-1.0, -0.0), scalar!(f32::floor), scalar!(f32::ceil), Square, SQRT, scalar!(|x: f32| x.sqrt().recip()),
    Exp, LN, scalar!(f32::sin), scalar!(f32::cos), scalar!(f32::tan), scalar!(f32::asin), scalar!(f32::acos),
    scalar!(f32::atan), scalar!(f32::recip), TANH, scalar!(f32::log10), scalar!(f32::round_ties_even),
    scalar!(f32::trunc), scalar!(|x: f32| if x == 0.0 { x } else { x.signum() }), scalar!(f32::exp_m1),
    scalar!(f32::sinh), scalar!(f32::asinh), scalar!(f32::cosh), scalar!(f32::acosh), scalar!(f32::atanh),
    scalar!(f32::ln_1p),
];

const POWER: Operator = Operator::Scalar(f32::powf);
const ANGLE: Operator = Operator::Scalar(f32::atan2);
const REMAINDER: Operator = Operator::Scalar(|a, b| a % b);
const NEAREST_REMAINDER: Operator = Operator::Scalar(nearest_remainder);
const QUOTIENT: Operator = Operator::Scalar(|a, b| (a / b).floor());

/// Each with whether its operands change places.
#[rustfmt::skip]
const BINARY: [(Operator, bool); 19] = [
    (Operator::Add, false), (Operator::Subtract, false), (Operator::Multiply, false), (Operator::Divide, false),
    (Operator::Max, false), (Operator::Min, false), (POWER, false), (Operator::Subtract, true),
    (Operator::Divide, true), (POWER, true), (ANGLE, false), (ANGLE, true), (REMAINDER, false), (REMAINDER, true),
    (Operator::Scalar(log_add_exp), false), (QUOTIENT, false), (QUOTIENT, true),
    (NEAREST_REMAINDER, false), (NEAREST_REMAINDER, true),
];

/// C's `remainder`: what is left by the nearest quotient, with ties to even.
fn nearest_remainder(a: f32, b: f32) -> f32 {
    let (a, b) = (f64::from(a), f64::from(b));
    let within_two = a % (2.0 * b);
    (if b.is_infinite() { within_two } else { within_two - (within_two / b).round_ties_even() * b }) as f32
}

/// To the nearest f16. Adding a power of two drops the bits that f16 lacks.
fn to_half(x: f32) -> f32 {
    let shift = f32::from_bits(x.abs().clamp(2_f32.powi(-14), 65536.0).to_bits() & 0x7f80_0000) * 8192.0;
    let rounded = (x.abs() + shift) - shift;
    if rounded > 65504.0 { f32::INFINITY } else { rounded }.copysign(x)
}

pub fn log_add_exp(a: f32, b: f32) -> f32 {
    a.max(b) + if a == b { 2_f32.ln() } else { (-(a - b).abs()).exp().ln_1p() }
}

/// Abramowitz and Stegun's 7.1.26, which is good to 1.5e-7.
pub fn erf(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.327_591_1 * f64::from(x.abs()));
    let series = [1.061_405_429, -1.453_152_027, 1.421_413_741, -0.284_496_736, 0.254_829_592];
    let complement = series.iter().fold(0.0, |sum, term| (sum + term) * t) * (-f64::from(x).powi(2)).exp();
    ((1.0 - complement) as f32).copysign(x)
}

fn relu(slope: f32) -> Function {
    if slope == 0.0 { RELU } else { Leaky(slope) }
}

fn elu(alpha: f32) -> Function {
    Function::Scalar(|x, alpha| if x < 0.0 { alpha * x.exp_m1() } else { x }, alpha)
}

fn power(exponent: f32) -> Function {
    match exponent {
        1.0 => Affine(1.0, 0.0),
        2.0 => Square,
        _ => Function::Scalar(f32::powf, exponent),
    }
}

/// The chain of functions that a layer is, if it is one.
pub fn functions(kind: &str, p: &Parameters) -> Checked<Option<Vec<Function>>> {
    let inner = || Checked::Ok(Affine(p.float(1, 1.0)?, p.float(2, 0.0)?));
    let log_base = || p.float(0, -1.0).map(|base| if base == -1.0 { 1.0 } else { base.ln() });
    Ok(Some(match kind {
        "Dropout" => vec![Affine(p.float(0, 1.0)?, 0.0)],
        "ReLU" => vec![relu(p.float(0, 0.0)?)],
        "Clip" => vec![Clamp(p.float(0, f32::MIN)?, p.float(1, f32::MAX)?)],
        "Sigmoid" => vec![SIGMOID],
        "TanH" => vec![TANH],
        "AbsVal" => vec![ABS],
        "Erf" => vec![scalar!(erf)],
        "Swish" => vec![Function::Activation(Activation::Silu)],
        "Softplus" | "BNLL" => vec![Function::Scalar(log_add_exp, 0.0)],
        "Mish" => vec![Mish],
        "GELU" => {
            vec![Function::Activation(if p.flag(0, false)? { Activation::GeluTanh } else { Activation::GeluErf })]
        }
        "HardSigmoid" => vec![Affine(p.float(0, 0.2)?, p.float(1, 0.5)?), Clamp(0.0, 1.0)],
        "HardSwish" => vec![HardSwish(p.float(0, 0.2)?, p.float(1, 0.5)?)],
        "ELU" => vec![elu(p.float(0, 0.1)?)],
        "SELU" => vec![elu(p.float(0, 1.673_263_2)?), Affine(p.float(1, 1.050_701)?, 0.0)],
        "CELU" => {
            vec![Function::Scalar(|x, alpha| if x < 0.0 { alpha * (x / alpha).exp_m1() } else { x }, p.float(0, 1.0)?)]
        }
        "Threshold" => vec![Function::Scalar(|x, least| f32::from(x > least), p.float(0, 0.0)?)],
        "Shrink" => vec![
            Function::Scalar(|x, least| if x.abs() > least { x } else { 0.0 }, p.float(1, 0.5)?),
            Function::Scalar(|x, bias| if x == 0.0 { x } else { x - bias * x.signum() }, p.float(0, 0.0)?),
        ],
        // Every blob is held in f32, with the values that its type can have.
        "Cast" => match (p.int(0, 0)?, p.int(1, 0)?) {
            (1, 2) => vec![scalar!(to_half)],
            (1, 4) => vec![scalar!(|x: f32| f32::from_bits(x.to_bits() & 0xffff_0000))],
            (from, to) if from == to || to == 1 => vec![],
            (from, to) => return Err(format!("ncnn has no cast from type {from} to type {to}")),
        },
        "Exp" => vec![inner()?, Affine(log_base()?, 0.0), Exp],
        "Log" => vec![inner()?, LN, Affine(log_base()?.recip(), 0.0)],
        "Power" => vec![inner()?, power(p.float(0, 1.0)?)],
        "UnaryOp" => vec![choose(p, 0, &UNARY)?],
        _ => return Ok(None),
    }))
}

/// What a convolution or an inner product applies after its bias.
pub fn activation(p: &Parameters) -> Checked<Vec<Function>> {
    activation_at(p, 9)
}

/// The activation whose type is parameter `id`, and whose values are the next.
pub fn activation_at(p: &Parameters, id: u8) -> Checked<Vec<Function>> {
    Ok(match (choose(p, id, &[0, 1, 2, 3, 4, 5, 6])?, &p.floats(id + 1)?[..]) {
        (0, _) => vec![],
        (1, _) => vec![RELU],
        (2, &[slope, ..]) => vec![relu(slope)],
        (3, &[low, high, ..]) => vec![Clamp(low, high)],
        (4, _) => vec![SIGMOID],
        (5, _) => vec![Mish],
        (6, &[alpha, beta, ..]) => vec![HardSwish(alpha, beta)],
        (number, _) => return Err(format!("parameter {} has too few values for the activation {number}", id + 1)),
    })
}

pub fn binary(p: &Parameters) -> Checked<Rule> {
    let (operator, is_reversed) = choose(p, 0, &BINARY)?;
    let ordered = move |a, b| if is_reversed { (b, a) } else { (a, b) };
    if !p.flag(1, false)? {
        return Rule::joining(2..=2, move |plan, x, _| {
            let (a, b) = ordered(lined_up(x[0], x[1]), lined_up(x[1], x[0]));
            plan.combine(operator, a, b)
        });
    }
    let b = p.float(2, 0.0)?;
    let function = match p.int(0, 0)? {
        0 => Affine(1.0, b),
        1 => Affine(1.0, -b),
        2 => Affine(b, -0.0),
        4 => Clamp(b, f32::INFINITY),
        5 => Clamp(f32::NEG_INFINITY, b),
        6 => power(b),
        7 => Affine(-1.0, b),
        _ => {
            return Rule::single(move |plan, x, _| {
                let (a, b) = ordered(x, plan.scalar(b, x.rank()));
                plan.combine(operator, a, b)
            });
        }
    };
    Rule::single(move |plan, x, _| plan.apply(x, &[function]))
}

/// Raises `x` to the rank of `other`. Unlike numpy, ncnn lines up the outer axes wherever it can.
fn lined_up(x: Value, other: Value) -> Value {
    match x.shape() {
        _ if x.rank() >= other.rank() => x,
        &[length] if length != other.shape()[0] => x.raised(other.rank()),
        _ => x.extended(other.rank()),
    }
}

pub fn eltwise(p: &Parameters, bottoms: usize) -> Checked<Rule> {
    let operator = choose(p, 0, &[Operator::Multiply, Operator::Add, Operator::Max])?;
    let coefficients = if matches!(operator, Operator::Add) { p.floats(1)? } else { Vec::new() };
    if (1..bottoms).contains(&coefficients.len()) {
        return Err(format!("parameter 1 has {} coefficients for {bottoms} bottoms", coefficients.len()));
    }
    Rule::joining(2..=usize::MAX, move |plan, x, _| {
        if x.iter().any(|other| other.shape() != x[0].shape()) {
            return Err("it wants blobs of one shape".into());
        }
        let scaled = |index: usize| [Affine(coefficients.get(index).copied().unwrap_or(1.0), 0.0)];
        (1..x.len()).try_fold(plan.apply(x[0], &scaled(0))?, |result, index| {
            let next = plan.apply(x[index], &scaled(index))?;
            plan.combine(operator, result, next)
        })
    })
}

pub fn glu(p: &Parameters) -> Checked<Rule> {
    let axis = p.int(0, 0)?;
    Rule::single(move |plan, x, _| {
        let axis = axes::axis(axis, x.rank())?;
        if x.shape()[axis] % 2 == 1 {
            return Err(format!("it wants an even size on axis {axis}"));
        }
        let gate = plan.map(x.part(axis, 1, 2), &[SIGMOID])?;
        plan.combine(Operator::Multiply, x.part(axis, 0, 2), gate)
    })
}

pub fn prelu() -> Checked<Rule> {
    Rule::single(|plan, x, weights| match weights[0].elements() {
        1 => plan.combine(Operator::Leaky, x, weights[0].raised(x.rank())),
        _ => plan.per_channel(Operator::Leaky, x, weights[0]),
    })
}
