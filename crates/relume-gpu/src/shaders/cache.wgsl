// Where keys and values lie, counted in quads of four values. A page holds PAGE positions of each head in turn: first
// the keys by quad, for threads that each take a key, then the values by position, for threads that each take a quad.

const QUADS = (HEAD_SIZE + 3u) / 4u;

// The first quads of a key and of its value. `cell` is a page times PAGE, plus the position within it.
fn entry_starts(cell: u32, head: u32, heads: u32) -> vec2<u32> {
    return (cell / PAGE * heads + head) * 2u * PAGE * QUADS + vec2(cell % PAGE, (PAGE + cell % PAGE) * QUADS);
}

// A quad of the head that starts at `start` of the kernel's `x`, padded with zeros.
fn head_quad(start: u32, quad: u32) -> vec4<f32> {
    let columns = 4u * quad + vec4(0u, 1u, 2u, 3u);
    let place = start + min(columns, vec4(HEAD_SIZE - 1u));
    return select(vec4(0.0), vec4(x[place.x], x[place.y], x[place.z], x[place.w]), columns < vec4(HEAD_SIZE));
}
