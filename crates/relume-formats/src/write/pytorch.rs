//! A state dict as `torch.save` writes it: a ZIP archive of one pickle, and the bytes of each tensor.

use std::io::Write;
use std::path::Path;

use relume_diagnostic::{At, Result};
use relume_tensor::DType;

use super::archive::Archive;
use super::{Entry, Next, byte_count, put};
use crate::encodings::strided;
use crate::error::Parsed;

const STORAGES: [(DType, &str); 10] = [
    (DType::F64, "Double"),
    (DType::F32, "Float"),
    (DType::F16, "Half"),
    (DType::BF16, "BFloat16"),
    (DType::I64, "Long"),
    (DType::I32, "Int"),
    (DType::I16, "Short"),
    (DType::I8, "Char"),
    (DType::U8, "Byte"),
    (DType::Bool, "Bool"),
];

/// Writes a new file. Quantised blocks become flat bytes, as IPEX-LLM keeps them.
pub fn pytorch(path: &Path, layout: &[Entry], next: &mut Next<'_>) -> Result<()> {
    let pickle = state_dict(layout).at(path)?;
    let mut archive = Archive::create(path)?;
    for (name, content) in [("data.pkl", &pickle[..]), ("byteorder", b"little"), ("version", b"3\n")] {
        archive.start(&format!("archive/{name}"), content.len() as u64)?.write_all(content).at(path)?;
    }
    for (index, entry) in layout.iter().enumerate() {
        put(archive.start(&format!("archive/data/{index}"), byte_count(entry))?, next(index)?, entry, path)?;
    }
    archive.finish()
}

pub(super) fn is_pytorch_type(dtype: DType) -> bool {
    STORAGES.iter().any(|(own, _)| *own == dtype)
}

fn state_dict(layout: &[Entry]) -> Parsed<Vec<u8>> {
    // Protocol 2, an empty dict, and a mark.
    let mut pickle = Pickle(b"\x80\x02}(".to_vec());
    for (index, (name, dtype, shape)) in layout.iter().enumerate() {
        let bytes = dtype.byte_count(shape).ok_or_else(|| format!("tensor {name:?} is too large"))?;
        let (dtype, shape) = if let DType::Blocks(_) = dtype { (DType::U8, &vec![bytes]) } else { (*dtype, shape) };
        let known = STORAGES.iter().find(|(own, _)| *own == dtype);
        let (_, storage) = known.ok_or_else(|| format!("tensor {name:?} is {dtype}, which PyTorch cannot hold"))?;

        pickle.text(name).code("ctorch._utils\n_rebuild_tensor_v2\n((");
        pickle.text("storage").code(format!("ctorch\n{storage}Storage\n")).text(&index.to_string()).text("cpu");
        pickle.number(bytes / dtype.unit().1).code("tQ");
        pickle.number(0).tuple(shape).tuple(&strided::c_order(shape, 1));
        // No gradient, and no hooks.
        pickle.code(b"\x89ccollections\nOrderedDict\n)RtR");
    }
    pickle.code("u.");
    Ok(pickle.0)
}

struct Pickle(Vec<u8>);

impl Pickle {
    fn code(&mut self, code: impl AsRef<[u8]>) -> &mut Self {
        self.0.extend(code.as_ref());
        self
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.code("X").code((text.len() as u32).to_le_bytes()).code(text)
    }

    fn number(&mut self, number: usize) -> &mut Self {
        match i32::try_from(number) {
            Ok(small) => self.code("J").code(small.to_le_bytes()),
            Err(_) => self.code(b"\x8a\x08").code((number as u64).to_le_bytes()),
        }
    }

    fn tuple(&mut self, numbers: &[usize]) -> &mut Self {
        numbers.iter().fold(self.code("("), |pickle, &number| pickle.number(number)).code("t")
    }
}
