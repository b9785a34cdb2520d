// A product with many rows. A workgroup takes TILE_ROWS rows and 64 outputs, and passes them through workgroup memory
// a group at a time, with the weights decoded. A thread sums ROWS rows of four outputs in registers.

const TILE_OUTPUTS = 64u;
const ACROSS = TILE_OUTPUTS / 4u;
const DOWN = THREADS / ACROSS;
const TILE_ROWS = DOWN * ROWS;
// The quads that a thread brings in for each group.
const INPUT_LOADS = 8u * TILE_ROWS / THREADS;
const WEIGHT_LOADS = 8u * TILE_OUTPUTS / THREADS;

// By quad. The extra row keeps the quads of one row in different banks.
var<workgroup> tile_inputs: array<array<vec4<f32>, TILE_ROWS + 1u>, 8>;
var<workgroup> tile_weights: array<array<vec4<f32>, TILE_OUTPUTS>, 8>;

// The next group, which is on its way while this one is multiplied.
var<private> next_inputs: array<vec4<f32>, INPUT_LOADS>;
var<private> next_weights: array<Packed, WEIGHT_LOADS>;

fn request(corner: vec2<u32>, thread: u32, group: u32) {
    for (var i = 0u; i < INPUT_LOADS; i++) {
        let row = corner.x + thread / 8u + i * (THREADS / 8u);
        next_inputs[i] = input(min(row, p.rows - 1u), 32u * group + 4u * (thread % 8u));
    }
    let output = min(corner.y + thread % TILE_OUTPUTS, p.outputs - 1u);
    for (var i = 0u; i < WEIGHT_LOADS; i++) {
        next_weights[i] = fetch(output, group, (thread / TILE_OUTPUTS * WEIGHT_LOADS + i) / QUADS_PER_WORD);
    }
}

fn stage(thread: u32) {
    for (var i = 0u; i < INPUT_LOADS; i++) {
        tile_inputs[thread % 8u][thread / 8u + i * (THREADS / 8u)] = next_inputs[i];
    }
    for (var i = 0u; i < WEIGHT_LOADS; i++) {
        let quad = thread / TILE_OUTPUTS * WEIGHT_LOADS + i;
        tile_weights[quad][thread % TILE_OUTPUTS] = decode(next_weights[i], quad);
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let corner = workgroup.xy * vec2(TILE_ROWS, TILE_OUTPUTS);
    let down = thread / ACROSS;
    let across = thread % ACROSS + ACROSS * vec4(0u, 1u, 2u, 3u);

    var slice: array<vec4<f32>, ROWS>;
    var four: array<vec4<f32>, ROWS>;
    var total: array<vec4<f32>, ROWS>;
    request(corner, thread, 0u);
    for (var done = 1u; done <= p.matrix.x; done++) {
        stage(thread);
        workgroupBarrier();
        let is_last = done == p.matrix.x;
        if !is_last {
            request(corner, thread, done);
        }
        for (var quad = 0u; quad < 8u; quad++) {
            let weights = &tile_weights[quad];
            let w = transpose(mat4x4(weights[across.x], weights[across.y], weights[across.z], weights[across.w]));
            for (var row = 0u; row < ROWS; row++) {
                let v = tile_inputs[quad][down + row * DOWN];
                slice[row] = fma(v.wwww, w[3], fma(v.zzzz, w[2], fma(v.yyyy, w[1], fma(v.xxxx, w[0], slice[row]))));
            }
        }
        workgroupBarrier();
        if is_last || done % p.slice == 0u {
            for (var row = 0u; row < ROWS; row++) {
                four[row] += slice[row];
                slice[row] = vec4(0.0);
            }
        }
        if is_last || done % (4u * p.slice) == 0u {
            for (var row = 0u; row < ROWS; row++) {
                total[row] += four[row];
                four[row] = vec4(0.0);
            }
        }
    }

    let outputs = corner.y + across;
    for (var i = 0u; i < ROWS; i++) {
        let row = corner.x + down + i * DOWN;
        if row < p.rows {
            let first = vec2(bias_of(row, outputs.x), bias_of(row, outputs.y));
            let y = activate(p.activation, total[i] + vec4(first, bias_of(row, outputs.z), bias_of(row, outputs.w)));
            for (var j = 0u; j < 4u; j++) {
                deliver(row, outputs[j], y[j]);
            }
        }
    }
}
