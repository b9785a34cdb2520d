//! NumPy's files: one array, or a ZIP archive of them.

use std::io::Write;
use std::path::Path;

use relume_diagnostic::{At, Diagnostic, Result};
use relume_tensor::DType;

use super::archive::Archive;
use super::{Entry, Next, byte_count, create, finish, put};
use crate::encodings::numpy;

/// Whether NumPy has this type of its own.
pub fn is_numpy_type(dtype: DType) -> bool {
    numpy::code(dtype).is_some_and(|code| code.starts_with(['<', '|']))
}

/// Writes a new `.npy` file. The layout must have one tensor.
pub fn npy(path: &Path, layout: &[Entry], next: &mut Next<'_>) -> Result<()> {
    let [entry] = layout else {
        let cause = format!("a .npy file holds one array, and there are {}", layout.len());
        return Err(Diagnostic::at(path, cause).remedy("end its name in .npz"));
    };
    let mut file = create(path)?;
    file.write_all(&header(entry, path)?).at(path)?;
    put(&mut file, next(0)?, entry, path)?;
    finish(file, path)
}

/// Writes a new `.npz` file.
pub fn npz(path: &Path, layout: &[Entry], next: &mut Next<'_>) -> Result<()> {
    let mut archive = Archive::create(path)?;
    for (index, entry) in layout.iter().enumerate() {
        let header = header(entry, path)?;
        let member =
            archive.start(&format!("{}.npy", entry.0), byte_count(entry).saturating_add(header.len() as u64))?;
        member.write_all(&header).at(path)?;
        put(member, next(index)?, entry, path)?;
    }
    archive.finish()
}

fn header((name, dtype, shape): &Entry, path: &Path) -> Result<Vec<u8>> {
    const START: &[u8] = b"\x93NUMPY\x01\x00";
    let code = numpy::code(*dtype).filter(|_| is_numpy_type(*dtype));
    let code = code.ok_or_else(|| Diagnostic::at(path, format!("tensor {name:?} is {dtype}, which NumPy lacks")))?;
    let sizes: String = shape.iter().map(|size| format!("{size}, ")).collect();
    let text = format!("{{'descr': '{code}', 'fortran_order': False, 'shape': ({sizes}), }}");
    // Padded so that the data is aligned.
    let width = (START.len() + 2 + text.len() + 1).next_multiple_of(64) - START.len() - 2 - 1;
    Ok([START, &(width as u16 + 1).to_le_bytes(), format!("{text:width$}\n").as_bytes()].concat())
}
