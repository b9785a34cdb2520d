//! The formats that a model can be written in, and all that differs between them.

use std::fs;
use std::path::Path;

use relume_diagnostic::{At, Diagnostic, Result, message, setting};
use relume_formats::gin::Gin;
use relume_formats::write::{self, Next, t5x};
use relume_formats::{Format, extension};
use relume_models::export::Planned;
use relume_models::{FAMILIES, t5x_state};
use relume_tensor::BlockType::{self, *};
use relume_tensor::DType::{self, BF16, F16, F32};

use crate::plan::Plan;
use crate::precision::{self, Precision};
use crate::settings;

pub struct Writer {
    pub format: Format,
    /// As a user asks for it.
    pub name: &'static str,
    /// The extensions of its one file. Without any, or in several shards, it is a folder.
    pub extensions: &'static [&'static str],
    /// The most bytes in one file by default, if it has shards.
    pub shard_bytes: Option<u64>,
    /// The floats that may be asked for.
    pub floats: &'static [DType],
    /// The blocks that may be asked for, from four bits to eight.
    pub blocks: &'static [BlockType],
    /// Whether its matrices are in blocks even if none are asked for.
    pub always_quantizes: bool,
    pub tokenizer: TokenizerPlace,
    /// The type of a tensor, given whether its values fit a type.
    pub dtype: fn(&Precision, &Planned, &dyn Fn(DType) -> bool) -> DType,
    /// Adds what its loaders want to know besides the family's config, given the type of the matrices.
    pub add_settings: fn(&mut Plan<'_>, DType),
    /// What `write` puts in a folder. A whole file's name stands for its shards.
    pub entries: fn(&Plan<'_>) -> Vec<String>,
    /// Writes the tensors to a new file, or into a folder that has the side files.
    pub write: fn(&Plan<'_>, &Path, &mut Next<'_>) -> Result<()>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TokenizerPlace {
    Files,
    Header,
    Nowhere,
}

const TRANSFORMERS: Writer = Writer {
    format: Format::Safetensors,
    name: "hf",
    extensions: &[],
    // What transformers long used.
    shard_bytes: Some(5_000_000_000),
    floats: &[F32, F16, BF16],
    blocks: &[],
    always_quantizes: false,
    tokenizer: TokenizerPlace::Files,
    dtype: |precision, tensor, _| precision.of_floats(tensor.dtype),
    add_settings: settings::for_transformers,
    entries: |_| vec!["model.safetensors".into()],
    write: |plan, path, next| write::transformers(path, &plan.layout, plan.shard_bytes, next),
};

const UNSHARDED: Writer = Writer { shard_bytes: None, add_settings: settings::for_others, ..TRANSFORMERS };

static WRITERS: [Writer; 7] = [
    TRANSFORMERS,
    Writer {
        format: Format::Gguf,
        name: "gguf",
        extensions: &["gguf"],
        // The most that the hub takes in one file.
        shard_bytes: Some(50_000_000_000),
        blocks: &[Q4_0, Q4_1, Q5_0, Q5_1, Q8_0],
        tokenizer: TokenizerPlace::Header,
        dtype: precision::for_gguf,
        add_settings: settings::for_gguf,
        entries: |_| vec!["model.gguf".into()],
        write: |plan, path, next| match plan.is_file() {
            true => write::gguf(path, &plan.extras.header, &plan.layout, next),
            false => write::gguf_splits(path, &plan.extras.header, &plan.layout, plan.shard_bytes, next),
        },
        ..TRANSFORMERS
    },
    Writer {
        format: Format::IpexLowBit,
        name: "ipex-low-bit",
        floats: &[F32],
        blocks: &[SymInt4, AsymInt4, SymInt5, AsymInt5, SymInt8],
        always_quantizes: true,
        dtype: precision::for_ipex,
        entries: |_| vec!["pytorch_model.bin".into(), "load_keys.json".into()],
        write: |plan, path, next| write::ipex_low_bit(path, &plan.layout, plan.shard_bytes, next),
        ..TRANSFORMERS
    },
    Writer {
        format: Format::T5x,
        name: "t5x",
        floats: &[F32, BF16],
        entries: entries_of_run,
        write: |plan, path, next| {
            let variables = start_t5x_run(plan, path)?;
            t5x::fill_step(&path.join(t5x::step_name(plan.step)), &variables, next)
        },
        ..UNSHARDED
    },
    Writer {
        format: Format::Orbax,
        name: "orbax",
        entries: entries_of_run,
        write: |plan, path, next| {
            let tree = match plan.extras.is_t5x_run {
                true => start_t5x_run(plan, path).map(|_| format!("{}/state", t5x::step_name(plan.step)))?,
                false => plan.extras.lone_tree.map_or_else(|| format!("{}/default", plan.step), String::from),
            };
            let names: Vec<_> = plan.layout.iter().map(|(name, ..)| &**name).collect();
            relume_formats::write_orbax(&path.join(tree), &names, next)
        },
        ..UNSHARDED
    },
    Writer {
        format: Format::Ncnn,
        name: "ncnn",
        floats: &[F32, F16],
        entries: |_| vec!["model.ncnn.param".into(), "model.ncnn.bin".into()],
        write: |plan, path, next| {
            write::ncnn(path, plan.extras.graph.as_deref().expect("its plan has one"), &plan.layout, next)
        },
        ..UNSHARDED
    },
    Writer {
        format: Format::Pytorch,
        name: "pytorch",
        extensions: &["pth", "pt"],
        tokenizer: TokenizerPlace::Nowhere,
        entries: |_| Vec::new(),
        write: |plan, path, next| write::pytorch(path, &plan.layout, next),
        ..UNSHARDED
    },
];

fn entries_of_run(plan: &Plan<'_>) -> Vec<String> {
    match plan.extras.is_t5x_run {
        true => vec!["model-info.txt".into(), t5x::step_name(plan.step)],
        false => vec![plan.extras.lone_tree.map_or_else(|| plan.step.to_string(), String::from)],
    }
}

/// Writes `model-info.txt`, and makes the step's folder.
fn start_t5x_run(plan: &Plan<'_>, run: &Path) -> Result<Vec<t5x::Variable>> {
    let gin = Gin::parse(&relume_formats::read_text(&run.join("config.gin"))?).at(run)?;
    let variables = t5x_state::variables(&plan.layout, t5x_state::scan_axis(Some(&gin)));
    let listing = t5x::model_info(&variables, t5x::Partitioning::of(Some(&gin)));
    write::file(&run.join("model-info.txt"), listing.as_bytes())?;
    let step = run.join(t5x::step_name(plan.step));
    fs::create_dir(&step).at(&step).map(|()| variables)
}

impl Writer {
    pub fn of(format: Format) -> &'static Self {
        WRITERS.iter().find(|writer| writer.format == format).expect("families list only what can be written")
    }

    /// The one of a family's `formats` that is `asked` for or that `out` is named for, and else the `usual` one.
    pub fn choose(
        family: &str,
        formats: &[Format],
        out: &Path,
        asked: Option<&str>,
        usual: Format,
    ) -> Result<&'static Self> {
        let named = extension::of(out).map(|own| Self::named(out, own, asked)).transpose()?;
        let Some(wanted) = named.map(|writer| writer.name).or(asked) else {
            return Ok(Self::of(if formats.contains(&usual) { usual } else { formats[0] }));
        };
        wanted.parse().ok().filter(|format| formats.contains(format)).map(Self::of).ok_or_else(|| {
            let names = |formats: &[Format]| Vec::from_iter(formats.iter().map(|&it| Self::of(it).name)).join(", ");
            let others = FAMILIES.iter().rev().filter(|info| info.name != family);
            let others =
                Vec::from_iter(others.map(|info| format!("{}: {}", info.name, names(info.formats)))).join("; ");
            Diagnostic::input(format!("{family} cannot be written as {wanted}")).remedy(message!(
                "{} takes {} for it ({others})",
                setting("to"),
                names(formats)
            ))
        })
    }

    fn named(out: &Path, extension: &str, asked: Option<&str>) -> Result<&'static Self> {
        let cause = match (WRITERS.iter().find(|writer| writer.extensions.contains(&extension)), asked) {
            (Some(Self { format, .. }), Some(asked)) if asked.parse() != Ok(*format) => {
                message!("its name says {format}, and {} says {asked}; change one of them", setting("to"))
            }
            (Some(writer), _) => return Ok(writer),
            _ if write::TensorFile::named(out).is_ok() => message!(
                "a model is more than that one file; name a folder, or convert with {} for one file of the stored tensors",
                setting("raw")
            ),
            _ => message!(
                "relume writes no model as a .{extension} file; leave the extension out for a folder, or end the name \
                 in .gguf or .pth"
            ),
        };
        Err(Diagnostic::input(Diagnostic::at(out, cause)))
    }
}
