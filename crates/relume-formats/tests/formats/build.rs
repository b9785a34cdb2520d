//! Small writers of the containers' encodings.

use std::io::{Cursor, Write};

use libdeflater::{CompressionLvl, Compressor};
use rmp::encode;
use serde_json::{Value, json};
use zip::write::SimpleFileOptions;

pub fn floats(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// Every index within `shape`, in C order.
pub fn indices(shape: &[usize]) -> Vec<Vec<usize>> {
    shape.iter().fold(vec![vec![]], |starts, &size| {
        starts.iter().flat_map(|start| (0..size).map(move |index| [&start[..], &[index]].concat())).collect()
    })
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut compressor = Compressor::new(CompressionLvl::fastest());
    let mut packed = vec![0; compressor.gzip_compress_bound(bytes.len())];
    let size = compressor.gzip_compress(bytes, &mut packed).unwrap();
    packed[..size].to_vec()
}

/// A tree's array, as [`msgpack`] expects it.
pub fn array(shape: &[usize], values: &[f32]) -> Value {
    json!({"extension": 1, "payload": [shape, "float32", {"binary": floats(values)}]})
}

/// JSON as MessagePack, with `{"extension", "payload"}` and `{"binary"}` for what JSON lacks.
pub fn msgpack(value: &Value) -> Vec<u8> {
    let mut out = Vec::new();
    match value {
        Value::Null => encode::write_nil(&mut out).unwrap(),
        Value::Bool(flag) => encode::write_bool(&mut out, *flag).unwrap(),
        Value::Number(number) => match number.as_i64() {
            Some(integer) => drop(encode::write_sint(&mut out, integer).unwrap()),
            None => encode::write_f64(&mut out, number.as_f64().unwrap()).unwrap(),
        },
        Value::String(text) => encode::write_str(&mut out, text).unwrap(),
        Value::Array(items) => {
            encode::write_array_len(&mut out, items.len() as u32).unwrap();
            out.extend(items.iter().flat_map(msgpack));
        }
        Value::Object(map) if map.contains_key("binary") => {
            let bytes: Vec<u8> = serde_json::from_value(map["binary"].clone()).unwrap();
            encode::write_bin(&mut out, &bytes).unwrap();
        }
        Value::Object(map) if map.contains_key("extension") => {
            let payload = msgpack(&map["payload"]);
            encode::write_ext_meta(&mut out, payload.len() as u32, map["extension"].as_i64().unwrap() as i8).unwrap();
            out.extend(payload);
        }
        Value::Object(map) => {
            encode::write_map_len(&mut out, map.len() as u32).unwrap();
            out.extend(map.iter().flat_map(|(key, value)| [msgpack(&json!(key)), msgpack(value)].concat()));
        }
    }
    out
}

/// A T5X `checkpoint` file.
pub fn t5x_tree(target: Value) -> Vec<u8> {
    msgpack(&json!({"version": 3, "optimizer": {"state": {"step": 5}, "target": target}}))
}

pub fn zip(entries: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in entries {
        archive.start_file(format!("archive/{name}"), SimpleFileOptions::default()).unwrap();
        archive.write_all(content).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

pub mod pickle {
    pub fn whole(object: &[u8]) -> Vec<u8> {
        [b"\x80\x02", object, b"."].concat()
    }

    pub fn text(text: &str) -> Vec<u8> {
        [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
    }

    pub fn int(value: usize) -> Vec<u8> {
        [b"\x8a\x08", &(value as u64).to_le_bytes()[..]].concat()
    }

    pub fn tuple(items: &[Vec<u8>]) -> Vec<u8> {
        [b"(", &items.concat()[..], b"t"].concat()
    }

    pub fn dict(entries: &[(&str, Vec<u8>)]) -> Vec<u8> {
        let items: Vec<_> = entries.iter().flat_map(|(key, value)| [text(key), value.clone()].concat()).collect();
        [b"}(", &items[..], b"u"].concat()
    }

    pub fn call(module: &str, name: &str, arguments: &[Vec<u8>]) -> Vec<u8> {
        [format!("c{module}\n{name}\n").as_bytes(), &tuple(arguments), b"R"].concat()
    }

    /// A view of the f32 storage "0".
    pub fn tensor(offset: usize, shape: &[usize], strides: &[usize]) -> Vec<u8> {
        let sizes = |sizes: &[usize]| tuple(&sizes.iter().map(|&size| int(size)).collect::<Vec<_>>());
        let storage = tuple(&[text("storage"), b"ctorch\nFloatStorage\n".into(), text("0"), text("cpu"), int(0)]);
        let arguments =
            [[&storage[..], b"Q"].concat(), int(offset), sizes(shape), sizes(strides), vec![0x89], dict(&[])];
        call("torch._utils", "_rebuild_tensor_v2", &arguments)
    }
}

/// What `torch.save` writes for `object`, with one storage.
pub fn torch(object: &[u8], storage: &[f32]) -> Vec<u8> {
    zip(&[("data.pkl", &pickle::whole(object)), ("byteorder", b"little"), ("data/0", &floats(storage))])
}

/// The same before torch 1.6.
pub fn legacy_torch(object: &[u8], storage: &[f32]) -> Vec<u8> {
    let magic = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    let system = pickle::dict(&[("little_endian", vec![0x88])]);
    let keys = pickle::tuple(&[pickle::text("0")]);
    let pickles = [magic, &pickle::int(1001)[..], &system, object, &keys].map(pickle::whole).concat();
    [pickles, (storage.len() as u64).to_le_bytes().into(), floats(storage)].concat()
}

/// A GGUF file with keys of (name, type, bytes), and one tensor of `kind` that has 2 rows of 4.
pub fn gguf(keys: &[(&str, u32, &[u8])], tensor: &str, kind: u32) -> Vec<u8> {
    let long = |value: usize| (value as u64).to_le_bytes();
    let text = |text: &str| [&long(text.len())[..], text.as_bytes()].concat();
    let mut out = [&b"GGUF\x03\0\0\0"[..], &long(1), &long(keys.len())].concat();
    for (key, kind, value) in keys {
        out.extend([&text(key)[..], &kind.to_le_bytes(), value].concat());
    }
    out.extend([&text(tensor)[..], &2u32.to_le_bytes(), &long(4), &long(2), &kind.to_le_bytes(), &long(0)].concat());
    out.resize(out.len().next_multiple_of(32), 0);
    [out, floats(&[0., 1., 2., 3., 4., 5., 6., 7.])].concat()
}
