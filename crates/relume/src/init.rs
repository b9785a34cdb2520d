//! Freshly initialised models: a family gives a blueprint, and a container writes what is drawn from it.

use std::path::Path;

use oorandom::Rand32;
use relume_formats::{AtomicFolder, Format};
use relume_models::fresh::{self, Blueprint, Initialiser, Planned, SideFile};
use relume_tensor::{Tensor, element_count};

use crate::{Error, Result};

/// The most elements in one tensor, which is held in memory.
const MOST_ELEMENTS: usize = 1 << 28;

/// Writes the tensors, given their names and a way to draw each, into a folder.
type Writer = fn(&Path, &[&str], &mut dyn FnMut(usize) -> relume_formats::Result<Tensor>) -> relume_formats::Result<()>;

/// What each family can be written as, its own format first.
const WRITERS: [(&str, Format, Writer); 1] = [("octo", Format::Orbax, |folder, names, draw| {
    relume_formats::write_orbax(&folder.join("0/default"), names, draw)
})];

/// How to initialise.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct InitOptions {
    /// The container. By default, the family's own.
    pub format: Option<String>,
    /// The same seed gives the same weights.
    pub seed: u64,
    /// Replaces an earlier output.
    pub force: bool,
}

/// Writes the model that a config describes to the folder `out`, with its framework's initialisers.
///
/// `progress` is given how many tensors are done, and how many there are. The folder appears whole or not at all.
pub fn init(config: &Path, out: &Path, options: &InitOptions, mut progress: impl FnMut(usize, usize)) -> Result<()> {
    let Blueprint { family, tensors, side_files } = blueprint(config)?;
    let write = writer(family, options.format.as_deref())?;
    if config.canonicalize().is_ok_and(|config| out.canonicalize().is_ok_and(|out| config.starts_with(out))) {
        return Err(Error::input(format!("{}: the config is in it; choose another output", out.display())));
    }
    let names: Vec<_> = tensors.iter().map(|tensor| &*tensor.name).collect();
    let mut done = 0;
    let mut next = |index: usize| {
        progress(done, tensors.len());
        done += 1;
        Ok(draw(&tensors[index], &mut Rand32::new_inc(options.seed, index as u64)))
    };
    let written = AtomicFolder::create(out, options.force).and_then(|folder| {
        write(&folder.path(), &names, &mut next)?;
        side_files.iter().try_for_each(|(name, content)| write_side_file(&folder, name, content))?;
        folder.commit()
    });
    written.map_err(Error::file)
}

fn blueprint(config: &Path) -> Result<Blueprint> {
    let fault = |message: String| Error::file(relume_formats::Error::new(config, message));
    let blueprint = fresh::blueprint(&relume_formats::read_json(config).map_err(Error::file)?)
        .unwrap_or_else(|| Err("it is not the config.json of an Octo, the only family that can be initialised".into()))
        .map_err(fault)?;
    match blueprint.tensors.iter().find(|tensor| element_count(&tensor.shape).is_none_or(|count| count > MOST_ELEMENTS))
    {
        Some(Planned { name, shape, .. }) => Err(fault(format!("it makes {name} {shape:?}, which is over 1 GiB"))),
        None => Ok(blueprint),
    }
}

fn writer(family: &str, format: Option<&str>) -> Result<Writer> {
    let mut writers = WRITERS.iter().filter(|(own, ..)| *own == family);
    let names: Vec<_> = writers.clone().map(|(_, format, _)| format.name()).collect();
    let wanted = format.map(str::parse::<Format>).transpose().map_err(Error::input)?;
    let found = writers.find(|(_, format, _)| wanted.is_none_or(|wanted| wanted == *format));
    found.map(|&(.., writer)| writer).ok_or_else(|| {
        Error::input(format!(
            "{family} cannot be written as {}; use --to {}",
            format.unwrap_or_default(),
            names.join(" or ")
        ))
    })
}

fn write_side_file(folder: &AtomicFolder, name: &str, content: &SideFile) -> relume_formats::Result<()> {
    match content {
        SideFile::Json(value) => folder.write(name, format!("{value:#}\n").as_bytes()),
        SideFile::Arrays(arrays) => {
            let names: Vec<_> = arrays.iter().map(|(name, _)| &**name).collect();
            relume_formats::write_flax(&folder.path().join(name), &names, |index| Ok(arrays[index].1.clone()))
        }
    }
}

fn draw(Planned { shape, initialiser, .. }: &Planned, random: &mut Rand32) -> Tensor {
    /// The deviation of a standard normal that is cut off at ±2.
    const TRUNCATED: f32 = 0.879_625_7;
    let count = shape.iter().product();
    let mut uniform = || 2.0 * random.rand_float() - 1.0;
    let values = match *initialiser {
        Initialiser::Constant(value) => vec![value; count],
        Initialiser::Uniform(limit) => (0..count).map(|_| limit * uniform()).collect(),
        Initialiser::Normal(deviation) => normals(uniform).take(count).map(|z| z * deviation).collect(),
        Initialiser::TruncatedNormal(deviation) => {
            normals(uniform).filter(|z| z.abs() < 2.0).take(count).map(|z| z * deviation / TRUNCATED).collect()
        }
    };
    Tensor::from_f32(shape.clone(), values)
}

/// Marsaglia's polar method, from numbers between -1 and 1.
fn normals(mut uniform: impl FnMut() -> f32) -> impl Iterator<Item = f32> {
    let pair = |[x, y]: [f32; 2]| {
        let square = x * x + y * y;
        (square > 0.0 && square < 1.0).then(|| (-2.0 * square.ln() / square).sqrt()).map(|gain| [x * gain, y * gain])
    };
    std::iter::repeat_with(move || [uniform(), uniform()]).filter_map(pair).flatten()
}
