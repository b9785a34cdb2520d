// A cache that keeps its values as they are.

alias Entry = vec4<f32>;

fn narrow(values: vec4<f32>) -> Entry {
    return values;
}

fn widen(entry: Entry) -> vec4<f32> {
    return entry;
}
