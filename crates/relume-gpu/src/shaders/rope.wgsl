// Rotary positions: a thread turns one pair of one head.

struct Rotate {
    angles: View,
    x: View,
    heads: u32,
    head_size: u32,
    pairs: u32,
}

var<immediate> p: Rotate;
@group(0) @binding(0) var<storage> angles: array<f32>;
@group(0) @binding(1) var<storage, read_write> x: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) thread: vec3<u32>) {
    let head = thread.x / p.pairs;
    if head >= p.heads {
        return;
    }
    let angle = at(p.angles, thread.y, thread.x % p.pairs);
    let cosine = angles[angle];
    let sine = angles[angle + p.pairs];
    let place = at(p.x, thread.y, head * p.head_size + thread.x % p.pairs);
    let first = x[place];
    let second = x[place + p.pairs];
    x[place] = first * cosine - second * sine;
    x[place + p.pairs] = second * cosine + first * sine;
}
