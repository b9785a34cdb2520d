// The norm, the bonus and the gate that follow `wkv7.wgsl`, in place. Rows are independent here.

@group(0) @binding(4) var<storage> r_k: array<f32>;
@group(0) @binding(5) var<storage> scale: array<f32>;
@group(0) @binding(6) var<storage> bias: array<f32>;
@group(0) @binding(7) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) workgroup: vec3<u32>,
    @builtin(num_workgroups) workgroups: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
) {
    let column = workgroup.x * HEAD_SIZE + min(thread, HEAD_SIZE - 1u);
    for (var row = workgroup.y; row < p.count; row += workgroups.y) {
        let o = out[at(p.out, row, column)];
        let deviation = o - select(0.0, head_sum(thread, o) / f32(HEAD_SIZE), p.is_centred != 0u);
        let variance = head_sum(thread, deviation * deviation) / f32(HEAD_SIZE);
        var y = deviation * inverseSqrt(variance + p.epsilon) * scale[column];
        if p.has_bias != 0u {
            y += bias[column];
        }
        let bonus = head_sum(thread, rk[at(p.rk, row, column)] * replacement_key(row, column) * r_k[column]);
        if thread < HEAD_SIZE {
            let gate = wag[at(p.wag, row, 2u * p.width + column)];
            out[at(p.out, row, column)] = fma(bonus, v[at(p.v, row, column)], y) * gate;
        }
    }
}
