// One column of a head's state, which a thread keeps from a span's first row to its last. The kernel binds `lists` and
// `states`, and lists spans as for `shift.wgsl`. Spare threads read and write nothing.

var<private> state: array<f32, HEAD_SIZE>;

fn state_at(span: u32, head: u32, key: u32, thread: u32) -> u32 {
    return (lists[span + 3u] * p.width + head * HEAD_SIZE + key) * HEAD_SIZE + thread;
}

// A span at position 0 starts from zeros.
fn load_state(span: u32, head: u32, thread: u32) {
    if lists[span + 2u] > 0u && thread < HEAD_SIZE {
        for (var key = 0u; key < HEAD_SIZE; key++) {
            state[key] = states[state_at(span, head, key, thread)];
        }
    }
}

fn store_state(span: u32, head: u32, thread: u32) {
    if thread < HEAD_SIZE {
        for (var key = 0u; key < HEAD_SIZE; key++) {
            states[state_at(span, head, key, thread)] = state[key];
        }
    }
}
