// RWKV-7's recurrence. A workgroup takes one head of one span.

@group(0) @binding(4) var<storage> k_k: array<f32>;
@group(0) @binding(5) var<storage> lists: array<u32>;
@group(0) @binding(6) var<storage, read_write> states: array<f32>;
@group(0) @binding(7) var<storage, read_write> out: array<f32>;

var<workgroup> removal: array<f32, HEAD_SIZE>;
// For each key of a row: its receptance, its decay, minus its removal key times `a`, and its replacement key.
var<workgroup> by_key: array<vec4<f32>, HEAD_SIZE>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let span = p.count + 4u * workgroup.y;
    let own = min(thread, HEAD_SIZE - 1u);
    let column = workgroup.x * HEAD_SIZE + own;
    load_state(span, workgroup.x, thread);
    for (var row = lists[span]; row < lists[span] + lists[span + 1u]; row++) {
        let scaled = rk[at(p.rk, row, p.width + column)] * k_k[column];
        let unit = scaled / max(sqrt(head_sum(thread, scaled * scaled)), p.key_epsilon);
        if thread < HEAD_SIZE {
            let decay = exp(-p.max_decay_rate * wag[at(p.wag, row, column)]);
            let removed = -unit * wag[at(p.wag, row, p.width + column)];
            removal[own] = unit;
            by_key[own] = vec4(rk[at(p.rk, row, column)], decay, removed, replacement_key(row, column));
        }
        workgroupBarrier();

        var t = 0.0;
        for (var key = 0u; key < HEAD_SIZE; key++) {
            t = fma(removal[key], state[key], t);
        }
        let value = v[at(p.v, row, column)];
        var sum = 0.0;
        for (var key = 0u; key < HEAD_SIZE; key++) {
            let given = by_key[key];
            state[key] = fma(given.y, state[key], fma(given.z, t, given.w * value));
            sum = fma(given.x, state[key], sum);
        }
        if thread < HEAD_SIZE {
            out[at(p.out, row, column)] = sum;
        }
        workgroupBarrier();
    }
    store_state(span, workgroup.x, thread);
}
