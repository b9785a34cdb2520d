// Goes a share of the way from `a` to `b`, which repeat along a wider row of weights.

struct Blend {
    a: View,
    b: View,
    weights: View,
    out: View,
    rows: u32,
    width: u32,
    // The width of `a` and `b`.
    period: u32,
}

var<immediate> p: Blend;
@group(0) @binding(0) var<storage> a: array<f32>;
@group(0) @binding(1) var<storage> b: array<f32>;
@group(0) @binding(2) var<storage> weights: array<f32>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) thread: vec3<u32>, @builtin(num_workgroups) workgroups: vec3<u32>) {
    for (var i = thread.x; i < p.rows * p.width; i += workgroups.x * THREADS) {
        let row = i / p.width;
        let column = i % p.width;
        let start = a[at(p.a, row, column % p.period)];
        let end = b[at(p.b, row, column % p.period)];
        out[at(p.out, row, column)] = fma(end - start, weights[at(p.weights, row, column)], start);
    }
}
