// Attention in one pass, with a running softmax. A workgroup takes one head of the cache and BLOCKS blocks of four
// queries from one sequence; the query heads that share it count as consecutive queries. It goes through the keys in
// rounds of THREADS: each thread scores one key, and then sums one quad of the values of every LANES-th key.
//
// Rounds start at multiples of THREADS, and a hidden key adds an exact zero, so a query has the same bits whichever
// others are beside it.

struct Attend {
    x: View,
    out: View,
    // Where the list of tiles starts.
    tiles: u32,
    // Of this piece of the cache.
    first_head: u32,
    heads: u32,
    // The query heads for each of the cache's.
    sharing: u32,
    scale: f32,
    // Zero for none.
    soft_cap: f32,
    is_causal: u32,
    window: u32,
    // Of the position bias, or NONE.
    reach: u32,
}

// The queries of a workgroup.
struct Tile {
    // Of the span's first query.
    row: u32,
    position: u32,
    // Among the span's.
    first: u32,
    count: u32,
    // The end of the keys that any of them sees.
    keys: u32,
    // Where the sequence's pages are listed, after the tiles.
    pages: u32,
}

var<immediate> p: Attend;
@group(0) @binding(0) var<storage> lists: array<u32>;
@group(0) @binding(1) var<storage> x: array<f32>;
@group(0) @binding(2) var<storage> cache: array<Entry>;
@group(0) @binding(3) var<storage> bias: array<f32>;
@group(0) @binding(4) var<storage, read_write> out: array<f32>;

var<workgroup> queries: array<array<vec4<f32>, QUADS>, 4u * BLOCKS>;
// By block and key, the weights of a round. At the end, by query of a block and thread, the sums.
var<workgroup> weights: array<array<vec4<f32>, THREADS>, 4>;
var<workgroup> value_starts: array<u32, THREADS>;

// For each block, a component or a column for each query.
var<private> scores: array<vec4<f32>, BLOCKS>;
var<private> most: array<vec4<f32>, BLOCKS>;
var<private> total: array<vec4<f32>, BLOCKS>;
var<private> sums: array<mat4x4<f32>, BLOCKS>;

// Where a query of the tile starts in `x`, or its result in `out`.
fn query_start(view: View, tile: Tile, first_head: u32, query: u32) -> u32 {
    let index = tile.first + query;
    return at(view, tile.row + index / p.sharing, (first_head + index % p.sharing) * HEAD_SIZE);
}

fn score(key_start: u32) {
    for (var quad = 0u; quad < QUADS; quad++) {
        let k = widen(cache[key_start + quad * PAGE]);
        for (var block = 0u; block < BLOCKS; block++) {
            let i = 4u * block + vec4(0u, 1u, 2u, 3u);
            let q = transpose(mat4x4(queries[i.x][quad], queries[i.y][quad], queries[i.z][quad], queries[i.w][quad]));
            scores[block] = fma(q[3], k.wwww, fma(q[2], k.zzzz, fma(q[1], k.yyyy, fma(q[0], k.xxxx, scores[block]))));
        }
    }
}

fn position_bias(heads: vec4<u32>, key: u32, positions: vec4<u32>) -> vec4<f32> {
    if p.reach == NONE {
        return vec4(0.0);
    }
    let distance = min(max(vec4(key + p.reach), positions) - positions, vec4(2u * p.reach));
    let place = heads * (2u * p.reach + 1u) + distance;
    return vec4(bias[place.x], bias[place.y], bias[place.z], bias[place.w]);
}

// Turns a block's scores into weights, and rescales what was summed under a lower maximum.
fn weigh(tile: Tile, first_head: u32, key: u32, block: u32, thread: u32) {
    let indices = tile.first + 4u * block + vec4(0u, 1u, 2u, 3u);
    let positions = tile.position + indices / p.sharing;
    let biases = position_bias(first_head + indices % p.sharing, key, positions);
    let is_recent = (vec4(key) <= positions) & (positions - key < vec4(p.window));
    let is_seen = vec4(key < tile.keys) & (is_recent | vec4(p.is_causal == 0u));
    var scaled = scores[block] * p.scale;
    if p.soft_cap > 0.0 {
        scaled = p.soft_cap * hyperbolic_tangent(scaled / p.soft_cap);
    }
    let own = select(vec4(LOWEST), scaled + biases, is_seen);
    let highest = max(most[block], workgroup_max(thread, own));
    let kept = fade(highest - most[block]);
    let weight = select(vec4(0.0), fade(highest - own), is_seen);
    weights[block][thread] = weight;
    most[block] = highest;
    total[block] = fma(total[block], kept, weight);
    let old = sums[block];
    sums[block] = mat4x4(old[0] * kept.x, old[1] * kept.y, old[2] * kept.z, old[3] * kept.w);
}

fn sum_values(keys: u32, lane: u32, quad: u32) {
    for (var first = lane; first < keys; first += 4u * LANES) {
        // Four at a time, so that their loads overlap.
        for (var i = 0u; i < 4u; i++) {
            let key = first + i * LANES;
            let v = widen(cache[value_starts[key] + quad]);
            for (var block = 0u; block < BLOCKS; block++) {
                let w = weights[block][key];
                let old = sums[block];
                sums[block] = mat4x4(
                    fma(w.xxxx, v, old[0]),
                    fma(w.yyyy, v, old[1]),
                    fma(w.zzzz, v, old[2]),
                    fma(w.wwww, v, old[3]),
                );
            }
        }
    }
}

// Adds up the lanes of a block, and writes its rows.
fn finish(tile: Tile, first_head: u32, block: u32, sum: mat4x4<f32>, own_total: vec4<f32>, thread: u32) {
    let totals = workgroup_sum(thread, own_total);
    for (var query = 0u; query < 4u; query++) {
        weights[query][thread] = sum[query];
    }
    workgroupBarrier();
    for (var task = thread; task < 4u * QUADS; task += THREADS) {
        let query = task / QUADS;
        let quad = task % QUADS;
        if 4u * block + query < tile.count {
            var result = vec4(0.0);
            for (var lane = 0u; lane < min(LANES, tile.keys); lane++) {
                result += weights[query][lane * QUADS + quad];
            }
            result /= totals[query];
            let start = query_start(p.out, tile, first_head, 4u * block + query) + 4u * quad;
            for (var i = 0u; i < min(4u, HEAD_SIZE - 4u * quad); i++) {
                out[start + i] = result[i];
            }
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let own = p.tiles + 6u * workgroup.x;
    let tile = Tile(lists[own], lists[own + 1u], lists[own + 2u], lists[own + 3u], lists[own + 4u], lists[own + 5u]);
    let first_head = (p.first_head + workgroup.y) * p.sharing;
    for (var i = thread; i < 4u * BLOCKS * QUADS; i += THREADS) {
        let start = query_start(p.x, tile, first_head, min(i / QUADS, tile.count - 1u));
        queries[i / QUADS][i % QUADS] = head_quad(start, i % QUADS);
    }
    for (var block = 0u; block < BLOCKS; block++) {
        most[block] = vec4(LOWEST);
    }

    let reached = tile.position + tile.first / p.sharing + 1u;
    let oldest = reached - min(reached, p.window);
    for (var first = oldest / THREADS * THREADS; first < tile.keys; first += THREADS) {
        workgroupBarrier();
        let key = first + thread;
        // What lies beyond the last key may be anything, and zero times that need not be zero.
        let held = min(key, tile.keys - 1u);
        let starts = entry_starts(lists[p.tiles + tile.pages + held / PAGE] * PAGE + held % PAGE, workgroup.y, p.heads);
        value_starts[thread] = starts.y;
        scores = array<vec4<f32>, BLOCKS>();
        if key < tile.keys {
            score(starts.x);
        }
        for (var block = 0u; block < BLOCKS; block++) {
            weigh(tile, first_head, key, block, thread);
        }
        workgroupBarrier();
        if thread < LANES * QUADS {
            sum_values(min(tile.keys - first, THREADS), thread / QUADS, thread % QUADS);
        }
    }

    for (var block = 0u; block < BLOCKS; block++) {
        finish(tile, first_head, block, sums[block], total[block], thread);
    }
}
