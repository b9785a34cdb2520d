// The activations. WGSL's `tanh` and `exp` may give anything once they overflow, and its `min` and `max` may drop a
// NaN, so every exponent here is at most zero and every limit is a comparison.

// e to the minus `x`, which is not negative.
fn fade(x: vec4<f32>) -> vec4<f32> {
    // By its bits, as a compiler with fast maths would make a `min` of comparing floats.
    let bits = bitcast<vec4<u32>>(x);
    let is_large = (bits > vec4(0x43480000u)) & (bits <= vec4(0x7f800000u));
    return exp(-select(x, vec4(200.0), is_large));
}

fn sigmoid(x: vec4<f32>) -> vec4<f32> {
    let small = fade(abs(x));
    return select(vec4(1.0), small, x < vec4(0.0)) / (1.0 + small);
}

fn hyperbolic_tangent(x: vec4<f32>) -> vec4<f32> {
    let small = fade(2.0 * abs(x));
    let far = (1.0 - small) / (1.0 + small);
    // Near zero that difference loses its digits, and the series has them.
    let square = x * x;
    let series = fma(fma(square, vec4(-17.0 / 315.0), vec4(2.0 / 15.0)), square, vec4(-1.0 / 3.0));
    return select(select(far, -far, x < vec4(0.0)), fma(x * square, series, x), abs(x) < vec4(0.15));
}

// The standard normal distribution, by formula 7.1.26 of Abramowitz and Stegun: within 7.5e-8.
fn normal_share(x: vec4<f32>) -> vec4<f32> {
    let t = 1.0 / fma(abs(x), vec4(0.3275911 * 0.70710678), vec4(1.0));
    var series = fma(t, vec4(1.061405429), vec4(-1.453152027));
    series = fma(series, t, vec4(1.421413741));
    series = fma(series, t, vec4(-0.284496736));
    series = fma(series, t, vec4(0.254829592));
    let below = x < vec4(0.0);
    return fma(select(-t, t, below) * series, 0.5 * fade(0.5 * x * x), select(vec4(1.0), vec4(0.0), below));
}

fn activate(activation: u32, x: vec4<f32>) -> vec4<f32> {
    let positive = select(x, vec4(0.0), x < vec4(0.0));
    switch activation {
        case RELU: { return positive; }
        case RELU_SQUARED: { return positive * positive; }
        case GELU_TANH: { return x * sigmoid(x * fma(x * x, vec4(0.044715 * 1.5957691), vec4(1.5957691))); }
        case GELU_ERF: { return x * normal_share(x); }
        case SILU: { return x * sigmoid(x); }
        case SIGMOID: { return sigmoid(x); }
        case TANH: { return hyperbolic_tangent(x); }
        default: { return x; }
    }
}
