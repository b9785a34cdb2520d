// What RWKV-7's two kernels share. In both, a workgroup takes one head, and a thread one of its columns.

struct Wkv7 {
    // At the receptances, which the keys follow.
    rk: View,
    v: View,
    wag: View,
    out: View,
    // Where the spans are listed, for `wkv7.wgsl`; how many rows there are, for `wkv7_output.wgsl`.
    count: u32,
    width: u32,
    max_decay_rate: f32,
    key_epsilon: f32,
    has_bias: u32,
    is_centred: u32,
    epsilon: f32,
    padding: u32,
}

var<immediate> p: Wkv7;
@group(0) @binding(0) var<storage> rk: array<f32>;
@group(0) @binding(1) var<storage> v: array<f32>;
@group(0) @binding(2) var<storage> wag: array<f32>;
@group(0) @binding(3) var<storage> k_a: array<f32>;

// Spare threads repeat the last column, add nothing to a sum, and write nothing.
fn head_sum(thread: u32, value: f32) -> f32 {
    return workgroup_sum(thread, vec4(select(0.0, value, thread < HEAD_SIZE))).x;
}

fn replacement_key(row: u32, column: u32) -> f32 {
    let a = wag[at(p.wag, row, p.width + column)];
    return rk[at(p.rk, row, p.width + column)] * fma(a - 1.0, k_a[column], 1.0);
}
