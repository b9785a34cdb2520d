// Decodes the rows of a table that a list of ids names. Ids that lie in another piece of the table are left out.

struct Gather {
    matrix: vec4<u32>,
    out: View,
    ids: u32,
    first_id: u32,
    rows: u32,
    width: u32,
}

var<immediate> p: Gather;
@group(0) @binding(2) var<storage> lists: array<u32>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) thread: vec3<u32>) {
    let row = lists[p.ids + thread.y] - p.first_id;
    let column = 4u * thread.x;
    if row >= p.rows || column >= p.width {
        return;
    }
    let quad = thread.x % 8u;
    let values = decode(fetch(row, thread.x / 8u, quad / QUADS_PER_WORD), quad);
    for (var i = 0u; i < min(4u, p.width - column); i++) {
        out[at(p.out, thread.y, column + i)] = values[i];
    }
}
