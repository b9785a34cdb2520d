// What the two kernels of `x · Wᵀ` share: their input, their epilogue, and the order of a sum.
//
// The groups of a row are dealt into at most 32 slices of `p.slice` groups. A slice is one chain of fused
// multiply-adds; each four slices are added from left to right, and so are those sums. `matvec.wgsl` gives each slice a
// thread and `tiles.wgsl` takes them in turn, so a row has the same bits in a batch of any size.

struct Product {
    // The groups in a row, and where the table of levels, the scales and the high bits start.
    matrix: vec4<u32>,
    x: View,
    gate: View,
    out: View,
    // These and all after `activation` are for PATCHES. Each pair is down, then across.
    image: vec2<u32>,
    result: vec2<u32>,
    stride: vec2<u32>,
    dilation: vec2<u32>,
    padding: vec2<u32>,
    rows: u32,
    inputs: u32,
    outputs: u32,
    slice: u32,
    // Where the bias starts, or NONE; and how far apart those of two rows are, or zero.
    bias: u32,
    bias_stride: u32,
    ending: u32,
    activation: u32,
    kernel_width: u32,
    first_patch: u32,
}

var<immediate> p: Product;
@group(0) @binding(2) var<storage> x: array<vec4<f32>>;
@group(0) @binding(3) var<storage> bias: array<f32>;
@group(0) @binding(4) var<storage> gate: array<f32>;
@group(0) @binding(5) var<storage, read_write> out: array<f32>;

// Where in `x` an input lies, or NONE for a zero. With PATCHES, a row is what a convolution's kernel covers.
fn locate(row: u32, column: u32) -> u32 {
    if !PATCHES {
        return select(NONE, at(p.x, row, column), column < p.inputs);
    }
    let channels = p.x.y;
    let tap = vec2(column / channels / p.kernel_width, column / channels % p.kernel_width);
    let line = (p.first_patch + row) / p.result.y;
    let centre = vec2(line % p.result.x, (p.first_patch + row) % p.result.y);
    // In the padding before the image, this wraps round to beyond it.
    let cell = centre * p.stride + tap * p.dilation - p.padding;
    let pixel = (line / p.result.x * p.image.x + cell.x) * p.image.y + cell.y;
    return select(NONE, at(p.x, pixel, column % channels), column < p.inputs && all(cell < p.image));
}

fn one_input(row: u32, column: u32) -> f32 {
    let place = locate(row, column);
    return select(0.0, x[select(0u, place / 4u, place != NONE)][place % 4u], place != NONE);
}

// Four inputs. ALIGNED promises that they are one word of `x`, and that plain rows are whole groups.
fn input(row: u32, column: u32) -> vec4<f32> {
    if !ALIGNED {
        let first = vec2(one_input(row, column), one_input(row, column + 1u));
        return vec4(first, one_input(row, column + 2u), one_input(row, column + 3u));
    }
    if !PATCHES {
        return x[at(p.x, row, 0u) / 4u + column / 4u];
    }
    let place = locate(row, column);
    return select(vec4(0.0), x[select(0u, place / 4u, place != NONE)], place != NONE);
}

fn deliver(row: u32, output: u32, y: f32) {
    if output >= p.outputs {
        return;
    }
    let place = at(p.out, row, output);
    switch p.ending {
        case ADD: { out[place] += y; }
        case ADD_GATED: { out[place] = fma(y, gate[at(p.gate, row, output)], out[place]); }
        case MULTIPLY: { out[place] *= y; }
        default: { out[place] = y; }
    }
}

fn bias_of(row: u32, output: u32) -> f32 {
    if p.bias == NONE {
        return 0.0;
    }
    return bias[p.bias + min(row, p.rows - 1u) * p.bias_stride + min(output, p.outputs - 1u)];
}
