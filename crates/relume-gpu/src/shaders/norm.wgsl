// Normalises, then activates. A workgroup takes `p.size` adjacent columns of one row, or with OVER_ROWS of all rows.
// With IN_PLACE, `out` is also the input.

struct Norm {
    x: View,
    out: View,
    size: u32,
    // How many values a workgroup takes.
    count: u32,
    // Where the first workgroup's scales and biases start, and the step to those of the next across.
    first_scale: u32,
    scale_step: u32,
    has_bias: u32,
    is_centred: u32,
    epsilon: f32,
    activation: u32,
}

var<immediate> p: Norm;
@group(0) @binding(0) var<storage> x: array<f32>;
@group(0) @binding(1) var<storage> scale: array<f32>;
@group(0) @binding(2) var<storage> bias: array<f32>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;

// A thread takes four values at a time, so that their loads overlap.
const SPREAD = THREADS * vec4(0u, 1u, 2u, 3u);

fn column(i: vec4<u32>) -> vec4<u32> {
    return select(i, i % p.size, OVER_ROWS);
}

fn places(view: View, workgroup: vec3<u32>, i: vec4<u32>) -> vec4<u32> {
    return at(view, workgroup.x, workgroup.y * p.size) + select(vec4(0u), i / p.size * view.y, OVER_ROWS) + column(i);
}

// Values less `mean`, and zeros beyond the last.
fn deviations(workgroup: vec3<u32>, first: u32, mean: f32) -> vec4<f32> {
    let i = first + SPREAD;
    let is_real = i < vec4(p.count);
    let place = places(p.x, workgroup, select(vec4(first), i, is_real));
    if IN_PLACE {
        return select(vec4(0.0), vec4(out[place.x], out[place.y], out[place.z], out[place.w]) - mean, is_real);
    }
    return select(vec4(0.0), vec4(x[place.x], x[place.y], x[place.z], x[place.w]) - mean, is_real);
}

fn average(thread: u32, sums: vec4<f32>) -> f32 {
    return workgroup_sum(thread, vec4(sums.x + sums.y + sums.z + sums.w)).x / f32(p.count);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    var mean = 0.0;
    if p.is_centred != 0u {
        var sums = vec4(0.0);
        for (var first = thread; first < p.count; first += 4u * THREADS) {
            sums += deviations(workgroup, first, 0.0);
        }
        mean = average(thread, sums);
    }
    var squares = vec4(0.0);
    for (var first = thread; first < p.count; first += 4u * THREADS) {
        let deviation = deviations(workgroup, first, mean);
        squares = fma(deviation, deviation, squares);
    }
    let gain = inverseSqrt(average(thread, squares) + p.epsilon);

    for (var first = thread; first < p.count; first += 4u * THREADS) {
        let i = min(first + SPREAD, vec4(p.count - 1u));
        let own = p.first_scale + workgroup.y * p.scale_step + column(i);
        let scales = vec4(scale[own.x], scale[own.y], scale[own.z], scale[own.w]);
        var y = deviations(workgroup, first, mean) * gain * scales;
        if p.has_bias != 0u {
            y += vec4(bias[own.x], bias[own.y], bias[own.z], bias[own.w]);
        }
        y = activate(p.activation, y);
        let place = places(p.out, workgroup, i);
        for (var j = 0u; j < 4u; j++) {
            if first + j * THREADS < p.count {
                out[place[j]] = y[j];
            }
        }
    }
}
