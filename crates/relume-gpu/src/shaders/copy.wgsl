// Copies rows of words: in order, or those that a list names. Rows that lie in another piece are left out.

struct Rows {
    x: View,
    out: View,
    // Where the list starts, or NONE.
    list: u32,
    first_listed: u32,
    listed_rows: u32,
    rows: u32,
    width: u32,
}

var<immediate> p: Rows;
@group(0) @binding(0) var<storage> lists: array<u32>;
@group(0) @binding(1) var<storage> x: array<u32>;
@group(0) @binding(2) var<storage, read_write> out: array<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) thread: vec3<u32>, @builtin(num_workgroups) workgroups: vec3<u32>) {
    for (var i = thread.x; i < p.rows * p.width; i += workgroups.x * THREADS) {
        let row = i / p.width;
        var source = row;
        if p.list != NONE {
            source = lists[p.list + row] - p.first_listed;
            if source >= p.listed_rows {
                continue;
            }
        }
        out[at(p.out, row, i % p.width)] = x[at(p.x, source, i % p.width)];
    }
}
