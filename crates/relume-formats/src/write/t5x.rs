//! A T5X training state: the folder of one step, and the list of it that lies in the run's folder.

use std::io::{self, Write};
use std::path::Path;

use relume_diagnostic::{At, Diagnostic, Result};
use relume_tensor::DType;
use rmp::encode;

use super::flax::{write_array, write_tree};
pub use super::model_info::{Partitioning, model_info};
use super::{Next, announced, create, finish, zarr};
use crate::encodings::numpy;

/// One array of a training state.
#[derive(Clone, Debug)]
pub struct Variable {
    /// Its path, which starts with `target/` or `state/`.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// Outermost first.
    pub shape: Vec<usize>,
    /// The logical name of each axis. An array with them can be partitioned, and gets a folder; others are inline.
    pub axes: Option<Vec<&'static str>>,
}

/// The name of a step's folder.
pub fn step_name(step: u64) -> String {
    format!("checkpoint_{step}")
}

/// Writes the arrays, in the order given, and then the tree, into a folder that exists.
pub fn fill_step(folder: &Path, variables: &[Variable], next: &mut Next<'_>) -> Result<()> {
    let mut fetch = |index: usize| {
        let Variable { name, dtype, shape, .. } = &variables[index];
        announced(next(index)?, name, *dtype, shape, folder)
    };
    for (index, variable) in variables.iter().enumerate().filter(|(_, variable)| variable.axes.is_some()) {
        zarr::write(&folder.join(array_name(variable, folder)?), &fetch(index)?)?;
    }
    let path = folder.join("checkpoint");
    let mut file = create(&path)?;
    file.write_all(b"\x82\xa7version\x03\xa9optimizer").at(&path)?;
    let names: Vec<_> = variables.iter().map(|variable| &*variable.name).collect();
    write_tree(&mut file, &path, &names, &mut |file, index| match &variables[index] {
        variable @ Variable { axes: Some(_), .. } => {
            write_spec(file, variable, &array_name(variable, folder)?).at(&path)
        }
        _ => write_array(file, &fetch(index)?).at(&path),
    })?;
    finish(file, &path)
}

fn array_name(Variable { name, .. }: &Variable, folder: &Path) -> Result<String> {
    let is_plain = (name.starts_with("target/") || name.starts_with("state/")) && !name.contains(['\\', '\0']);
    let refusal = || Diagnostic::at(folder, format!("{name:?} is not the name of a T5X array"));
    is_plain.then(|| name.replace('/', ".")).ok_or_else(refusal)
}

/// What TensorStore needs to open the array.
fn write_spec(out: &mut impl Write, Variable { dtype, shape, .. }: &Variable, array: &str) -> io::Result<()> {
    fn words(out: &mut impl Write, words: &[&str]) -> io::Result<()> {
        Ok(words.iter().try_for_each(|word| encode::write_str(out, word))?)
    }
    fn sizes(out: &mut impl Write, key: &str, sizes: &[usize]) -> io::Result<()> {
        words(out, &[key])?;
        encode::write_array_len(out, sizes.len() as u32)?;
        Ok(sizes.iter().try_for_each(|&size| encode::write_uint(out, size as u64).map(drop))?)
    }
    encode::write_map_len(out, 4)?;
    words(out, &["driver", "zarr", "dtype", numpy::name(*dtype).expect("its array was written"), "kvstore"])?;
    encode::write_map_len(out, 2)?;
    words(out, &["driver", "file", "path", &format!("{array}/"), "metadata"])?;
    encode::write_map_len(out, 3)?;
    sizes(out, "chunks", &zarr::chunk_shape(shape, *dtype))?;
    words(out, &["compressor"])?;
    encode::write_map_len(out, 2)?;
    words(out, &["id", "gzip", "level"])?;
    encode::write_sint(out, zarr::LEVEL.into())?;
    sizes(out, "shape", shape)
}
