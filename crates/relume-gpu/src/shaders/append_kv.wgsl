// Stores keys and values: a thread takes one quad of each. The list holds each row's cell in the cache.

struct Remember {
    // At the first key of this piece of the cache.
    x: View,
    cells: u32,
    heads: u32,
    // From a key to its value.
    to_value: u32,
}

var<immediate> p: Remember;
@group(0) @binding(0) var<storage> lists: array<u32>;
@group(0) @binding(1) var<storage> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> cache: array<Entry>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) thread: vec3<u32>) {
    let head = thread.x / QUADS;
    let quad = thread.x % QUADS;
    if head >= p.heads {
        return;
    }
    let starts = entry_starts(lists[p.cells + thread.y], head, p.heads);
    let key = at(p.x, thread.y, head * HEAD_SIZE);
    cache[starts.x + quad * PAGE] = narrow(head_quad(key, quad));
    cache[starts.y + quad] = narrow(head_quad(key + p.to_value, quad));
}
