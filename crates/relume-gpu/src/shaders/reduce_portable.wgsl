// The functions of `reduce_subgroups.wgsl`, through workgroup memory alone.

// The threads that each reduce a share of the values, before all threads reduce what those found.
const FOLDERS = 16u;

var<workgroup> published: array<vec4<f32>, THREADS>;
var<workgroup> partials: array<vec4<f32>, FOLDERS>;

fn combine(a: vec4<f32>, b: vec4<f32>, is_sum: bool) -> vec4<f32> {
    return select(max(a, b), a + b, is_sum);
}

fn reduce(thread: u32, value: vec4<f32>, is_sum: bool) -> vec4<f32> {
    published[thread] = value;
    workgroupBarrier();
    if thread < FOLDERS {
        var partial = value;
        for (var i = thread + FOLDERS; i < THREADS; i += FOLDERS) {
            partial = combine(partial, published[i], is_sum);
        }
        partials[thread] = partial;
    }
    workgroupBarrier();
    var result = partials[0];
    for (var i = 1u; i < FOLDERS; i++) {
        result = combine(result, partials[i], is_sum);
    }
    return result;
}

fn workgroup_sum(thread: u32, value: vec4<f32>) -> vec4<f32> {
    return reduce(thread, value, true);
}

fn workgroup_max(thread: u32, value: vec4<f32>) -> vec4<f32> {
    return reduce(thread, value, false);
}

fn sum_of_four(thread: u32, value: f32) -> f32 {
    workgroupBarrier();
    published[thread].x = value;
    workgroupBarrier();
    let first = thread & ~3u;
    return published[first].x + published[first + 1u].x + published[first + 2u].x + published[first + 3u].x;
}
