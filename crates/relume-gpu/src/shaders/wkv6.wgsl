// RWKV-6's WKV, with its norm and its gate. A workgroup takes one head of one span.

struct Wkv6 {
    // At the keys, which the values, receptances and gates follow.
    x: View,
    decay: View,
    out: View,
    spans: u32,
    width: u32,
    clamps_keys: u32,
    has_bias: u32,
    is_centred: u32,
    epsilon: f32,
}

var<immediate> p: Wkv6;
@group(0) @binding(0) var<storage> lists: array<u32>;
@group(0) @binding(1) var<storage> x: array<f32>;
@group(0) @binding(2) var<storage> decay: array<f32>;
@group(0) @binding(3) var<storage> bonus: array<f32>;
@group(0) @binding(4) var<storage> scale: array<f32>;
@group(0) @binding(5) var<storage> bias: array<f32>;
@group(0) @binding(6) var<storage, read_write> states: array<f32>;
@group(0) @binding(7) var<storage, read_write> out: array<f32>;

// For each key of a row: itself, its receptance, its bonus, and its decay.
var<workgroup> by_key: array<vec4<f32>, HEAD_SIZE>;

fn average(thread: u32, value: f32) -> f32 {
    return workgroup_sum(thread, vec4(select(0.0, value, thread < HEAD_SIZE))).x / f32(HEAD_SIZE);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let span = p.spans + 4u * workgroup.y;
    // Spare threads repeat the last column, and write nothing.
    let own = min(thread, HEAD_SIZE - 1u);
    let column = workgroup.x * HEAD_SIZE + own;
    load_state(span, workgroup.x, thread);
    for (var row = lists[span]; row < lists[span] + lists[span + 1u]; row++) {
        let place = at(p.x, row, column) + p.width * vec4(0u, 1u, 2u, 3u);
        let value = x[place.y];
        let gate = x[place.w];
        let z = decay[at(p.decay, row, column)];
        let rate = exp(select(z, 10.0, z > 10.0));
        if thread < HEAD_SIZE {
            let key = x[place.x] * select(1.0, rate, p.clamps_keys != 0u && z < 0.0);
            by_key[own] = vec4(key, x[place.z], bonus[column], fade(vec4(rate)).x);
        }
        workgroupBarrier();
        var sum = 0.0;
        for (var key = 0u; key < HEAD_SIZE; key++) {
            let given = by_key[key];
            let added = given.x * value;
            sum = fma(given.y, fma(given.z, added, state[key]), sum);
            state[key] = fma(given.w, state[key], added);
        }

        let deviation = sum - select(0.0, average(thread, sum), p.is_centred != 0u);
        var y = deviation * inverseSqrt(average(thread, deviation * deviation) + p.epsilon) * scale[column];
        if p.has_bias != 0u {
            y += bias[column];
        }
        if thread < HEAD_SIZE {
            out[at(p.out, row, column)] = y * gate;
        }
    }
    store_state(span, workgroup.x, thread);
}
