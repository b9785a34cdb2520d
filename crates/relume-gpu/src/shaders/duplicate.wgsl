// Copies rows within one binding. The list holds pairs: a row, and the row that it replaces.

struct Duplicate {
    list: u32,
    pairs: u32,
    width: u32,
}

var<immediate> p: Duplicate;
@group(0) @binding(0) var<storage> lists: array<u32>;
@group(0) @binding(1) var<storage, read_write> rows: array<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) thread: vec3<u32>, @builtin(num_workgroups) workgroups: vec3<u32>) {
    for (var i = thread.x; i < p.pairs * p.width; i += workgroups.x * THREADS) {
        let pair = p.list + 2u * (i / p.width);
        rows[lists[pair + 1u] * p.width + i % p.width] = rows[lists[pair] * p.width + i % p.width];
    }
}
