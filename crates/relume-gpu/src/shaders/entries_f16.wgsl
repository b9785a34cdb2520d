// A cache in f16.

alias Entry = vec2<u32>;

// Drivers differ in how they round and in what they make of too large a value, so both are settled here: to the
// nearest, and to a NaN, which is reported when a result is read.
fn narrow(values: vec4<f32>) -> Entry {
    let bits = bitcast<vec4<u32>>(values);
    let rounded = bitcast<vec4<f32>>((bits + 0xfffu + ((bits >> vec4(13u)) & vec4(1u))) & vec4(0xffffe000u));
    let spoilt = select(vec4(0u), vec4(0x7fffu), (bits & vec4(0x7fffffffu)) >= vec4(0x477ff000u));
    return vec2(pack2x16float(rounded.xy), pack2x16float(rounded.zw)) | spoilt.xz | (spoilt.yw << vec2(16u));
}

fn widen(entry: Entry) -> vec4<f32> {
    return vec4(unpack2x16float(entry.x), unpack2x16float(entry.y));
}
