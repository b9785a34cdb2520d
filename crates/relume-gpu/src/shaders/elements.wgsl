// A chain of operations that each take a value on its own, over a range of up to four buffers. A thread keeps to one
// index, so no step waits for another thread.

struct Elements {
    // Where the steps are listed. Each is an operation, the slot that it writes, the slots that it reads in a byte
    // each, and its argument.
    steps: u32,
    step_count: u32,
    start: u32,
    count: u32,
}

var<immediate> p: Elements;
@group(0) @binding(0) var<storage> lists: array<u32>;
@group(0) @binding(1) var<storage, read_write> slot_0: array<f32>;
@group(0) @binding(2) var<storage, read_write> slot_1: array<f32>;
@group(0) @binding(3) var<storage, read_write> slot_2: array<f32>;
@group(0) @binding(4) var<storage, read_write> slot_3: array<f32>;

fn result(step: vec4<u32>, values: vec4<f32>, i: u32) -> f32 {
    let old = values[step.y];
    let a = values[step.z & 255u];
    let b = values[step.z >> 8u];
    switch step.x {
        case WRITE: { return bitcast<f32>(lists[step.w + i]); }
        case ADD_SCALED: { return fma(bitcast<f32>(step.w), a, old); }
        case SCALE: { return bitcast<f32>(step.w) * old; }
        // Comparisons, so that a NaN stays one.
        case CLAMP: { return select(select(old, a, old < a), b, old > b); }
        default: { return activate(step.w, vec4(old)).x; }
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) thread: vec3<u32>, @builtin(num_workgroups) workgroups: vec3<u32>) {
    for (var i = thread.x; i < p.count; i += workgroups.x * THREADS) {
        let place = p.start + i;
        var values = vec4(slot_0[place], slot_1[place], slot_2[place], slot_3[place]);
        var is_written = vec4(false);
        for (var index = 0u; index < p.step_count; index++) {
            let own = p.steps + 4u * index;
            let step = vec4(lists[own], lists[own + 1u], lists[own + 2u], lists[own + 3u]);
            let is_target = vec4(step.y) == vec4(0u, 1u, 2u, 3u);
            values = select(values, vec4(result(step, values, i)), is_target);
            is_written |= is_target;
        }
        if is_written.x { slot_0[place] = values.x; }
        if is_written.y { slot_1[place] = values.y; }
        if is_written.z { slot_2[place] = values.z; }
        if is_written.w { slot_3[place] = values.w; }
    }
}
