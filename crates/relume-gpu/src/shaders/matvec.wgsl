// A product with few rows, which is bound by reading the weights. A workgroup takes a panel of outputs and ROWS rows;
// a thread takes one slice of one output, and no weight is read twice.

const SLICES = THREADS / PANEL;

var<workgroup> fours: array<f32, ROWS * THREADS / 4u>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let first_row = workgroup.x * ROWS;
    let output = workgroup.y * PANEL + thread / 4u % PANEL;
    let slice = thread / (4u * PANEL) * 4u + thread % 4u;
    let end = min((slice + 1u) * p.slice, p.matrix.x);

    var sums: array<f32, ROWS>;
    for (var group = slice * p.slice; group < end; group++) {
        for (var word = 0u; word < WORDS; word++) {
            let packed = fetch(output, group, word);
            for (var i = 0u; i < QUADS_PER_WORD; i++) {
                let quad = word * QUADS_PER_WORD + i;
                let w = decode(packed, quad);
                for (var row = 0u; row < ROWS; row++) {
                    let v = input(min(first_row + row, p.rows - 1u), 32u * group + 4u * quad);
                    sums[row] = fma(v.w, w.w, fma(v.z, w.z, fma(v.y, w.y, fma(v.x, w.x, sums[row]))));
                }
            }
        }
    }

    for (var row = 0u; row < ROWS; row++) {
        let four = sum_of_four(thread, sums[row]);
        if thread % 4u == 0u {
            fours[row * THREADS / 4u + thread / 4u] = four;
        }
    }
    workgroupBarrier();
    let row = thread / PANEL;
    if row < ROWS && first_row + row < p.rows {
        var total = 0.0;
        for (var i = 0u; i < SLICES / 4u; i++) {
            total += fours[row * THREADS / 4u + i * PANEL + thread % PANEL];
        }
        let own = workgroup.y * PANEL + thread % PANEL;
        deliver(first_row + row, own, activate(p.activation, vec4(total + bias_of(first_row + row, own))).x);
    }
}
