// For each row, the first column that holds its maximum, plus one; or zero, if a value is NaN or infinite.

struct Best {
    x: View,
    out: View,
    width: u32,
}

var<immediate> p: Best;
@group(0) @binding(0) var<storage> x: array<u32>;
@group(0) @binding(1) var<storage, read_write> out: array<u32>;

// A thread loads so many values at a time.
const STRIDE = 8u;
const EXPONENT = 0x7f800000u;

var<workgroup> winner: atomic<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if thread == 0u {
        atomicStore(&winner, NONE);
    }
    var best = min(thread, p.width - 1u);
    var most = bitcast<f32>(x[at(p.x, workgroup.x, best)]);
    var is_finite = true;
    for (var first = thread; first < p.width; first += STRIDE * THREADS) {
        for (var i = 0u; i < STRIDE; i++) {
            let column = min(first + i * THREADS, p.width - 1u);
            // By its bits, as a compiler may assume that floats are finite.
            let bits = x[at(p.x, workgroup.x, column)];
            is_finite &= (bits & EXPONENT) != EXPONENT;
            best = select(best, column, bitcast<f32>(bits) > most);
            most = max(most, bitcast<f32>(bits));
        }
    }
    let overall = workgroup_max(thread, vec4(most)).x;
    if !is_finite || most == overall {
        atomicMin(&winner, select(0u, best + 1u, is_finite));
    }
    workgroupBarrier();
    if thread == 0u {
        out[at(p.out, workgroup.x, 0u)] = atomicLoad(&winner);
    }
}
