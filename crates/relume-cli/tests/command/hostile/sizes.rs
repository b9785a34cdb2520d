//! Small files that ask for endless memory or time.

use std::fs;

use serde_json::json;

use super::*;
use crate::build::{self, pickle};

/// Files, and words of the refusal to read their tensors.
type Case<'a> = (&'a [(&'a str, &'a [u8])], &'a str);

#[track_caller]
fn refuse_all(cases: &[Case<'_>]) {
    for (files, words) in cases {
        export(&folder(files)).refuses(&[words]);
    }
}

/// A Zstandard frame of `blocks` runs of 128 KiB of zeros.
fn zstd_zeros(blocks: usize) -> Vec<u8> {
    [&b"\x28\xb5\x2f\xfd\x00\x38"[..], &b"\x02\x00\x10\x00".repeat(blocks - 1), b"\x03\x00\x10\x00"].concat()
}

#[test]
fn compressed_data_cannot_outgrow_what_it_declares() {
    let (listing, zstd) = (&listing(&["w"])[..], &zstd_zeros(1 << 16)[..]);
    let gzip = &build::gzip(&vec![0; 1 << 24])[..];
    let array = |size, compressor| zarray(size, size, Some(compressor));
    let index = ocdbt_record(0x0cdb_3a2a, &[&[0, 1], zstd].concat());
    // The method of the only entry, in its local header and in the directory.
    let mut archive = build::zip(&[("data.pkl", gzip)]);
    let directory = archive.windows(4).rposition(|window| window == b"PK\x01\x02").unwrap();
    (archive[8], archive[directory + 10]) = (8, 8);
    refuse_all(&[
        (&[("_METADATA", listing), ("w/.zarray", &array(16, "gzip")), ("w/0", gzip)], "does not hold 16 bytes"),
        (&[("_METADATA", listing), ("w/.zarray", &array(16, "zstd")), ("w/0", zstd)], "does not hold 16 bytes"),
        (&[("_METADATA", listing), ("w/.zarray", &array(1 << 40, "gzip")), ("w/0", gzip)], "cut short or damaged"),
        (&[("_METADATA", listing), ("w/.zarray", &array(1 << 33, "zstd")), ("w/0", zstd)], "not enough memory"),
        (&[("_METADATA", listing), ("manifest.ocdbt", &index)], "over the limit of 128 MiB"),
        (&[("model.pt", &archive)], "is compressed"),
    ]);
}

#[test]
fn a_picture_cannot_outgrow_its_limit() {
    let mut png = Vec::new();
    image::GrayImage::new(1, 1).write_to(&mut std::io::Cursor::new(&mut png), image::ImageFormat::Png).unwrap();
    // 400 MB as grey, and thrice that as RGB; then 4 GB.
    for side in [20_000_u32, 65_000] {
        png[16..24].copy_from_slice(&[side.to_be_bytes(); 2].concat());
        let checksum = libdeflater::crc32(&png[12..29]);
        png[29..33].copy_from_slice(&checksum.to_be_bytes());
        let files = folder(&[("a.png", &png), ("net.param", b"7767517\n1 1\nInput in 0 1 x\n")]);
        let flags = ["--threads", "1", "--inputs", "a.png", "--outputs", "out"];
        capped("forward", "net.param", &flags).current_dir(&files).refuses(&["a.png", "limit"]);
    }
}

#[test]
fn huge_shapes_and_counts_are_refused_before_they_are_allocated() {
    let (one, two) = (&listing(&["w"])[..], &listing(&["v", "w"])[..]);
    let safetensors = |header: &str| [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    let square = r#"{"w":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0]}}"#;
    let terabyte = r#"{"w":{"dtype":"U8","shape":[1099511627776],"data_offsets":[0,1099511627776]}}"#;
    let endless_list = [&0u32.to_le_bytes()[..], &u64::MAX.to_le_bytes(), &vec![0; 5 << 20]].concat();
    let torch = |tensor| build::torch(&pickle::dict(&[("w", tensor)]), &[0.0]);
    let spec = json!({"driver": "zarr", "dtype": "uint8", "kvstore": {"path": "w"}, "metadata": {"shape": [1]}});
    let zeros = format!("{{\"a\": [{}0]}}", "0,".repeat(20 << 20));
    let blobs = format!("7767517\n1 1\nNoop n 20000000 1 {}", "a ".repeat(20_000_001));
    let many = zarray(600_000, 1, None);
    refuse_all(&[
        (&[("model.safetensors", &safetensors(square))], "its header is damaged"),
        (&[("model.safetensors", &safetensors(terabyte))], "cut short"),
        (&[("m.gguf", b"GGUF\x03\0\0\0\xff\xff\xff\xff\xff\xff\xff\x7f\0\0\0\0\0\0\0\0")], "it announces"),
        (&[("m.gguf", &build::gguf(&[("list", 9, &endless_list)], "w", 0))], "too deep or too large"),
        (&[("m.msgpack", b"\x81\xa1a\xdd\xff\xff\xff\xff")], "cut short"),
        (&[("m.msgpack", &build::msgpack(&json!({"w": build::array(&[1 << 40], &[0.0])})))], "has 4 bytes"),
        (&[("m.pt", &torch(pickle::tensor(0, &[1 << 20, 1 << 20], &[0, 0])))], "repeats 4 stored bytes"),
        (&[("m.pt", &torch(pickle::tensor(0, &[1 << 62, 1 << 62], &[0, 0])))], "not possible"),
        (&[("_METADATA", one), ("w/.zarray", &zarray(1 << 50, 1 << 40, None))], "far more than its chunks hold"),
        (&[("_METADATA", one), ("w/.zarray", &zarray(1 << 30, 1, None))], "over 1048576 chunks"),
        (&[("_METADATA", two), ("v/.zarray", &many), ("w/.zarray", &many)], "over 1048576 chunks"),
        (&[("checkpoint", &build::t5x_tree(json!({"a": spec, "b": spec})))], "names the array of another"),
        (&[("model.safetensors.index.json", zeros.as_bytes())], "limit of 4000000 values"),
        (&[("_METADATA", zeros.as_bytes())], "limit of 4000000 values"),
        (&[("net.param", blobs.as_bytes())], "16 MiB limit"),
        (&[("net.param", b"7767517\n1 1\nMemoryData m 0 1 m 0=2000000000\n"), ("net.bin", b"1234")], "only 4 are left"),
    ]);
    let graph = "7767517\n2 2\nInput in 0 1 x 0=4 1=4 2=1\nInterp up 1 1 x y 0=1 3=2000000000 4=2000000000\n";
    capped("bench", &folder(&[("net.param", graph.as_bytes())]), &["--threads", "1"]).refuses(&["the limit is"]);
}

#[test]
fn deep_trees_cycles_and_shared_parts_end() {
    let deep = 200_000;
    let lists = [&9u32.to_le_bytes()[..], &1u64.to_le_bytes()].concat().repeat(deep);
    let state = |object: &[u8]| build::torch(&pickle::dict(&[("w", object.into())]), &[]);
    // Each level is a pair of the one below: 2⁴⁰ leaves.
    let doubled = [&b"N"[..], &b"2\x86".repeat(40)].concat();
    let listing = &listing(&["w"])[..];
    // A node whose two children are both the start of `file`.
    let branch = |height: u8, file: u8| {
        let mut body = [&[0, 0, height, 1, 1, 0, file][..], b"\x02\0\x01\x01\0\0ab", &[0, 0, 0, 0, 64, 64]].concat();
        body.resize(48, 0);
        ocdbt_record(0x0cdb_20de, &body)
    };
    let leaf = ocdbt_record(0x0cdb_20de, &[0; 48]);
    let root = &ocdbt_manifest("a", 1)[..];
    refuse_all(&[
        (&[("m.msgpack", &b"\x81\xa1a".repeat(deep))], "too deep"),
        (&[("m.gguf", &build::gguf(&[("list", 9, &lists)], "w", 0))], "too deep"),
        (&[("m.pt", &state(&[&b"N"[..], &b"\x85".repeat(deep)].concat()))], "too deep"),
        (&[("m.pt", &state(b"]2a"))], "contain themselves"),
        (&[("m.pt", &state(&doubled))], "too many"),
        (&[("model.safetensors.index.json", "{\"a\":".repeat(deep).as_bytes())], "recursion limit"),
        (&[("_METADATA", listing), ("manifest.ocdbt", root), ("a", &branch(1, b'a'))], "one node twice"),
        (&[("_METADATA", listing), ("manifest.ocdbt", root), ("a", &branch(1, b'b')), ("b", &leaf)], "one node twice"),
        (&[("net.param", b"7767517\n2 2\nNoop a 1 1 y x\nNoop b 1 1 x y\n")], "before layer \"b\""),
    ]);
}

#[test]
fn very_many_tensors_take_no_more_than_their_share_of_time() {
    let tree: Value = (0..100_000).map(|index| (format!("w{index:06}"), 1)).collect();
    let files = folder(&[("m.msgpack", &build::msgpack(&json!({"a": tree})))]);
    assert_eq!(capped("inspect", &files, &["--stats", "--json"]).json()["findings"], json!([]));
    capped("diff", &files, &[]).arg(files.path()).text();
}

#[test]
fn gin_cannot_nest_or_expand_without_end() {
    let doubling = (1..60).map(|n| format!("M{n} = [%M{0}, %M{0}]\n", n - 1)).collect::<String>();
    let cases = [
        (format!("a.b = {}{}", "[".repeat(200_000), "]".repeat(200_000)), "too large"),
        (format!("M0 = 1\n{doubling}a.b = %M59"), "macros"),
        ("A = %B\nB = %A\nnetwork.T5Config.mlp_activations = %A".into(), "mlp_activations"),
        ("#".repeat(2 << 20), "limit"),
    ];
    let copy = copy_of("t5-x-scanned");
    for (gin, words) in &cases {
        fs::write(copy.path().join("config.gin"), gin).unwrap();
        run(&copy, &["--tokens", "5,1"]).refuses(&["config.gin", words]);
    }
}

/// Where a value is, for each whole number in a config.
fn numbers(value: &Value, at: &str) -> Vec<String> {
    match value {
        Value::Object(map) => map.iter().flat_map(|(key, value)| numbers(value, &format!("{at}/{key}"))).collect(),
        Value::Array(items) => items.first().map(|first| numbers(first, &format!("{at}/0"))).unwrap_or_default(),
        _ => value.is_u64().then(|| at.to_owned()).into_iter().collect(),
    }
}

#[test]
fn an_absurd_number_in_a_config_is_refused_or_harmless() {
    let mut faults = Vec::new();
    let pictures = folder(&[]);
    image::RgbImage::new(8, 8).save(pictures.path().join("a.png")).unwrap();
    for name in ["t5-mt5", "llama-phi3-longrope", "phi-lowbit-asym-int5", "octo-old-readouts", "octo-stacked-bins"] {
        let (copy, sound) = (copy_of(name), fs::read(model(name).join("config.json")).unwrap());
        let sound: Value = serde_json::from_slice(&sound).unwrap();
        for (place, absurd) in numbers(&sound, "").iter().flat_map(|at| [0, 1 << 24, 1_u64 << 62].map(|n| (at, n))) {
            let mut config = sound.clone();
            *config.pointer_mut(place).unwrap() = absurd.into();
            fs::write(copy.path().join("config.json"), config.to_string()).unwrap();
            let mut command = match name.starts_with("octo") {
                true => capped("act", &copy, &["--threads", "1", "--image", "a.png", "--goal-image", "a.png"]),
                false => run(&copy, &["--tokens", "5,1"]),
            };
            let ended = command.current_dir(&pictures).output().unwrap();
            if !matches!(ended.status.code(), Some(0 | 1)) {
                faults.push(format!("{name}{place} = {absurd}: {:.300}", String::from_utf8_lossy(&ended.stderr)));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
