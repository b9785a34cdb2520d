// Reductions over a workgroup of THREADS, for adapters with subgroups. Every thread takes part, and gets the result.
// A subgroup is taken to be a run of consecutive threads, as it is in a workgroup of one dimension.

// One for each subgroup, which has at least four threads.
var<workgroup> partials: array<vec4<f32>, THREADS / 4u>;

// Publishes each subgroup's value, and returns how many there are.
fn publish(thread: u32, value: vec4<f32>) -> u32 {
    let size = subgroupAdd(1u);
    workgroupBarrier();
    if thread % size == 0u {
        partials[thread / size] = value;
    }
    workgroupBarrier();
    return THREADS / size;
}

fn workgroup_sum(thread: u32, value: vec4<f32>) -> vec4<f32> {
    let count = publish(thread, subgroupAdd(value));
    var sum = partials[0];
    for (var i = 1u; i < count; i++) {
        sum += partials[i];
    }
    return sum;
}

fn workgroup_max(thread: u32, value: vec4<f32>) -> vec4<f32> {
    let count = publish(thread, subgroupMax(value));
    var most = partials[0];
    for (var i = 1u; i < count; i++) {
        most = max(most, partials[i]);
    }
    return most;
}

// The sum over four consecutive threads, from left to right. Only the first of them gets it.
fn sum_of_four(thread: u32, value: f32) -> f32 {
    return value + subgroupShuffleDown(value, 1u) + subgroupShuffleDown(value, 2u) + subgroupShuffleDown(value, 3u);
}
