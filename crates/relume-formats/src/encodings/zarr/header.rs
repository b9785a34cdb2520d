//! The JSON header of an array, in versions 2 and 3.

use relume_tensor::DType;
use serde_json::Value;

use super::shard::Sharding;
use crate::encodings::compression::Compression;
use crate::encodings::{json, numpy};
use crate::error::Parsed;
use crate::limits;

pub struct Header {
    pub version: u8,
    pub dtype: DType,
    /// Whether each byte holds only a four-bit integer, which is read as an i8.
    pub is_int4: bool,
    pub shape: Vec<usize>,
    /// The shape of what one key holds.
    pub chunk: Vec<usize>,
    /// How a chunk is cut into inner chunks, if it is a shard.
    pub sharding: Option<Sharding>,
    pub compression: Compression,
    /// Whether a CRC-32C follows each compressed inner chunk.
    pub has_checksums: bool,
    /// Whether data that was left out stands for zeros. Otherwise it is lost.
    pub fills_with_zeros: bool,
    /// The first part of each chunk's key.
    key_prefix: Option<&'static str>,
    key_separator: &'static str,
}

fn refuse(what: &str, value: &Value) -> String {
    format!("its {what} is {value}, which is not supported")
}

fn dtype(name: &Value) -> Parsed<DType> {
    name.as_str().and_then(numpy::dtype).or((name == "int4").then_some(DType::I8)).ok_or_else(|| refuse("dtype", name))
}

fn sizes(what: &str, value: &Value, dtype: DType) -> Parsed<Vec<usize>> {
    let sizes = json::sizes(value).filter(|sizes| sizes.len() <= limits::RANK && dtype.byte_count(sizes).is_some());
    sizes.ok_or_else(|| refuse(what, value))
}

fn separator(value: &Value, default: &'static str) -> Parsed<&'static str> {
    match value.as_str() {
        None => Ok(default),
        Some(".") => Ok("."),
        Some("/") => Ok("/"),
        Some(_) => Err(refuse("dimension_separator", value)),
    }
}

fn is_zero(fill: &Value) -> bool {
    match fill {
        Value::Array(parts) => parts.iter().all(is_zero),
        _ => *fill == false || fill.as_f64().is_some_and(|number| number.to_bits() == 0),
    }
}

impl Header {
    pub fn version_2(header: &Value) -> Parsed<Self> {
        let require = |key: &str, holds: bool| if holds { Ok(()) } else { Err(refuse(key, &header[key])) };
        require("zarr_format", header["zarr_format"] == 2)?;
        require("order", header["order"] == "C")?;
        require("filters", header["filters"].is_null() || header["filters"].as_array().is_some_and(Vec::is_empty))?;
        let dtype = dtype(&header["dtype"])?;
        let compression = match &header["compressor"] {
            Value::Null => Compression::None,
            named => named["id"].as_str().and_then(Compression::named).ok_or_else(|| refuse("compressor", named))?,
        };
        Self {
            version: 2,
            dtype,
            is_int4: header["dtype"] == "int4",
            shape: sizes("shape", &header["shape"], dtype)?,
            chunk: sizes("chunks", &header["chunks"], dtype)?,
            sharding: None,
            compression,
            has_checksums: false,
            fills_with_zeros: is_zero(&header["fill_value"]),
            key_prefix: None,
            key_separator: separator(&header["dimension_separator"], ".")?,
        }
        .checked()
    }

    pub fn version_3(header: &Value) -> Parsed<Self> {
        let require = |key: &str, holds: bool| if holds { Ok(()) } else { Err(refuse(key, &header[key])) };
        let (grid, keys) = (&header["chunk_grid"], &header["chunk_key_encoding"]);
        require("zarr_format", header["zarr_format"] == 3)?;
        require("node_type", header["node_type"] == "array")?;
        require("chunk_grid", grid["name"] == "regular")?;
        require("chunk_key_encoding", keys["name"] == "default" || keys["name"] == "v2")?;
        require("storage_transformers", header["storage_transformers"][0].is_null())?;
        let dtype = dtype(&header["data_type"])?;
        let chunk = sizes("chunk_shape", &grid["configuration"]["chunk_shape"], dtype)?;

        let (mut codecs, mut sharding) = (&header["codecs"], None);
        if codecs[0]["name"] == "sharding_indexed" && codecs[1].is_null() {
            let inner = &codecs[0]["configuration"];
            let (Compression::None, has_checksum) = pipeline(&inner["index_codecs"])? else {
                return Err(refuse("index_codecs", &inner["index_codecs"]));
            };
            let inner_shape = sizes("inner chunk_shape", &inner["chunk_shape"], dtype)?;
            sharding = Some(Sharding::new(&chunk, inner_shape, inner["index_location"] == "start", has_checksum)?);
            codecs = &inner["codecs"];
        }
        let (compression, has_checksums) = pipeline(codecs)?;
        let (key_prefix, between) = if keys["name"] == "default" { (Some("c"), "/") } else { (None, ".") };
        Self {
            version: 3,
            dtype,
            is_int4: header["data_type"] == "int4",
            shape: sizes("shape", &header["shape"], dtype)?,
            chunk,
            sharding,
            compression,
            has_checksums,
            fills_with_zeros: is_zero(&header["fill_value"]),
            key_prefix,
            key_separator: separator(&keys["configuration"]["separator"], between)?,
        }
        .checked()
    }

    fn checked(self) -> Parsed<Self> {
        let Self { chunk, shape, .. } = &self;
        if chunk.len() != shape.len() || (chunk.contains(&0) && !shape.contains(&0)) {
            return Err(format!("chunks of {chunk:?} cannot tile the shape {shape:?}"));
        }
        Ok(self)
    }

    /// The chunks along each axis.
    pub fn grid(&self) -> Vec<usize> {
        self.shape.iter().zip(&self.chunk).map(|(size, &chunk)| size.div_ceil(chunk.max(1))).collect()
    }

    /// The shape of what is compressed as one.
    pub fn inner_shape(&self) -> &[usize] {
        self.sharding.as_ref().map_or(&self.chunk, |sharding| &sharding.inner_shape)
    }

    /// The bytes of its shape, its chunk or its inner chunk.
    pub fn bytes(&self, shape: &[usize]) -> usize {
        self.dtype.byte_count(shape).expect("the sizes were checked")
    }

    pub fn key(&self, position: &[usize]) -> String {
        let prefix = self.key_prefix.map(String::from);
        let parts: Vec<_> = prefix.into_iter().chain(position.iter().map(usize::to_string)).collect();
        if parts.is_empty() { "0".into() } else { parts.join(self.key_separator) }
    }
}

/// Little-endian bytes, then perhaps a compressor, then perhaps a checksum.
fn pipeline(codecs: &Value) -> Parsed<(Compression, bool)> {
    let name = |codec: &Value| codec["name"].as_str().or(codec.as_str()).unwrap_or_default().to_owned();
    let mut names: Vec<_> = codecs.as_array().into_iter().flatten().map(name).collect();
    let has_checksum = names.pop_if(|name| name == "crc32c").is_some();
    let compression = match &names[..] {
        _ if codecs[0]["configuration"]["endian"] == "big" => None,
        [bytes] if bytes == "bytes" => Some(Compression::None),
        [bytes, compressor] if bytes == "bytes" => Compression::named(compressor),
        _ => None,
    };
    Ok((compression.ok_or_else(|| refuse("list of codecs", codecs))?, has_checksum))
}
