// Reads a matrix that `weights.rs` packed, four weights (a quad) at a time.
//
// A row is cut into groups of 32 weights, whose codes fill WORDS words of 16 bytes. The same word of PANEL rows lies
// together, so that neighbouring threads read neighbouring bytes. Scales and the bits beyond a nibble follow all
// codes, in the same order. The kernel's `p.matrix` says where.

// The same buffer twice.
@group(0) @binding(0) var<storage> codes: array<vec4<u32>>;
@group(0) @binding(1) var<storage> sides: array<u32>;

const QUADS_PER_WORD = 8u / WORDS;

// A word of codes, and what else their group has.
struct Packed {
    word: vec4<u32>,
    // The scale, then the minimum or else the scale of the second half.
    factors: vec2<f32>,
    // The fifth and the sixth bits, or with AFFINE_HALVES the bits of the two minimums.
    high: vec2<u32>,
}

fn fetch(row: u32, group: u32, word: u32) -> Packed {
    let panel = row / PANEL * p.matrix.x + group;
    let place = panel * PANEL + row % PANEL;
    var packed = Packed(codes[(panel * WORDS + word) * PANEL + row % PANEL], vec2(1.0), vec2(0u));
    let scales = p.matrix.z;
    if FACTOR_BYTES == 16u {
        let at = scales + 4u * place;
        packed.factors = bitcast<vec2<f32>>(vec2(sides[at], sides[at + 1u]));
        packed.high = vec2(sides[at + 2u], sides[at + 3u]);
    } else if LEVELS == AFFINE_HALVES {
        packed.factors = unpack2x16float(sides[scales + 2u * place]);
        packed.high = bitcast<vec2<u32>>(unpack2x16float(sides[scales + 2u * place + 1u]));
    } else if FACTOR_BYTES == 2u {
        packed.factors = unpack2x16float(sides[scales + place / 2u] >> (16u * (place % 2u))).xx;
    } else if FACTOR_BYTES == 4u {
        packed.factors = unpack2x16float(sides[scales + place]);
    } else if FACTOR_BYTES == 8u {
        packed.factors = bitcast<vec2<f32>>(vec2(sides[scales + 2u * place], sides[scales + 2u * place + 1u]));
    }
    if BITS == 5u {
        packed.high.x = sides[p.matrix.w + place];
    } else if BITS == 6u {
        packed.high = vec2(sides[p.matrix.w + 2u * place], sides[p.matrix.w + 2u * place + 1u]);
    }
    return packed;
}

// The codes of a quad, a byte each.
fn code_bytes(packed: Packed, quad: u32) -> u32 {
    if BITS == 8u {
        return packed.word[quad % 4u];
    }
    let nibbles = (packed.word[quad / 2u] >> (4u * (quad % 2u))) & 0x0f0f0f0fu;
    if BITS == 4u {
        return nibbles;
    }
    let high = (packed.high >> vec2(quad)) & vec2(0x01010101u);
    return nibbles | (high.x << 4u) | (high.y << 5u);
}

fn halves(pairs: vec2<u32>) -> vec4<f32> {
    return vec4(unpack2x16float(pairs.x), unpack2x16float(pairs.y));
}

fn levels(bytes: u32) -> vec4<f32> {
    let code = (vec4(bytes) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
    if LEVELS == TABLE {
        let table = p.matrix.y + code;
        return bitcast<vec4<f32>>(vec4(sides[table.x], sides[table.y], sides[table.z], sides[table.w]));
    }
    if LEVELS == E5M2 || LEVELS == E4M3 {
        let half = select(code << vec4(8u), (code + (code & vec4(128u))) << vec4(7u), LEVELS == E4M3);
        return halves(half.xz | (half.yw << vec2(16u)));
    }
    // A code under the exponent of 2²³ is that number plus the code: GPUs add faster than they convert.
    let zero = select(0u, 1u << (BITS - 1u), LEVELS == SYMMETRIC);
    return bitcast<vec4<f32>>(code | vec4(0x4b000000u)) - (8388608.0 + f32(zero));
}

// Quad `quad` of the group, which must lie in the word that was fetched.
fn decode(packed: Packed, quad: u32) -> vec4<f32> {
    if LEVELS == FLOAT {
        return bitcast<vec4<f32>>(packed.word);
    }
    let pairs = select(packed.word.xy, packed.word.zw, quad % 2u == 1u);
    if LEVELS == HALF {
        return halves(pairs);
    }
    if LEVELS == BRAIN {
        return bitcast<vec4<f32>>((pairs.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
    }
    let level = levels(code_bytes(packed, quad));
    if LEVELS == AFFINE {
        return fma(level, packed.factors.xxxx, packed.factors.yyyy);
    }
    let scaled = level * select(packed.factors.x, packed.factors.y, quad >= 4u);
    if LEVELS == AFFINE_HALVES {
        return scaled + bitcast<f32>(select(packed.high.x, packed.high.y, quad >= 4u));
    }
    return scaled;
}
