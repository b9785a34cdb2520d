// The operations that take each value on its own.

struct Elements {
    a: View,
    b: View,
    c: View,
    out: View,
    operation: u32,
    activation: u32,
    factor: f32,
    rows: u32,
    width: u32,
    // The width of `a` and `b`, which repeat along a wider row.
    period: u32,
}

var<immediate> p: Elements;
@group(0) @binding(0) var<storage> a: array<f32>;
@group(0) @binding(1) var<storage> b: array<f32>;
@group(0) @binding(2) var<storage> c: array<f32>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;

fn result(row: u32, column: u32, old: f32) -> f32 {
    let in_a = at(p.a, row, column % p.period);
    let in_b = at(p.b, row, column % p.period);
    switch p.operation {
        case ADD_SCALED: { return fma(p.factor, a[in_a], old); }
        case SCALE: { return p.factor * old; }
        // Comparisons, so that a NaN stays one.
        case CLAMP: { return select(select(old, a[in_a], old < a[in_a]), b[in_b], old > b[in_b]); }
        case BLEND: { return fma(b[in_b] - a[in_a], c[at(p.c, row, column)], a[in_a]); }
        default: { return activate(p.activation, vec4(old)).x; }
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) thread: vec3<u32>, @builtin(num_workgroups) workgroups: vec3<u32>) {
    for (var i = thread.x; i < p.rows * p.width; i += workgroups.x * THREADS) {
        let place = at(p.out, i / p.width, i % p.width);
        out[place] = result(i / p.width, i % p.width, out[place]);
    }
}
