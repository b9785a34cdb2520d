// Gives each row the one before it. The list holds four words for each span: its first row, its rows, its position,
// and its row of `carried`.

struct Shift {
    x: View,
    out: View,
    spans: u32,
    width: u32,
}

var<immediate> p: Shift;
@group(0) @binding(0) var<storage> lists: array<u32>;
@group(0) @binding(1) var<storage> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> carried: array<f32>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) thread: vec3<u32>, @builtin(num_workgroups) workgroups: vec3<u32>) {
    let span = p.spans + 4u * thread.y;
    let first = lists[span];
    let rows = lists[span + 1u];
    for (var i = thread.x; i < rows * p.width; i += workgroups.x * THREADS) {
        let row = first + i / p.width;
        let column = i % p.width;
        if row > first {
            out[at(p.out, row, column)] = x[at(p.x, row - 1u, column)];
        } else {
            let kept = lists[span + 3u] * p.width + column;
            out[at(p.out, row, column)] = select(carried[kept], 0.0, lists[span + 2u] == 0u);
            carried[kept] = x[at(p.x, first + rows - 1u, column)];
        }
    }
}
