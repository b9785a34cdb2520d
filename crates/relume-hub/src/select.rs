//! Which of a repository's files are needed.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use relume_diagnostic::{message, setting};
use serde_json::Value;

use crate::error::{Failure, Outcome};
use crate::names::{is_gguf, splits, stays_inside};
use crate::{orbax, t5x};

/// Paths in a repository, with `/` between folders.
pub(crate) type Names = BTreeSet<String>;

const ADAPTER: &str = "adapter_config.json";
const ADAPTER_WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
const MODEL_SETTINGS: [&str; 6] =
    ["config.json", "generation_config.json", "bigdl_config.json", "load_keys.json", ADAPTER, "relume-adapter.json"];
const RUN_SETTINGS: [&str; 2] = ["config.gin", "model-info.txt"];
const TOKENIZER_SETTINGS: [&str; 4] =
    ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"];
/// Which of these is read depends on the model's family, so all are fetched.
const VOCABULARIES: [&str; 5] =
    ["spiece.model", "sentencepiece.model", "tokenizer.model", "paligemma_tokenizer.model", "tokenizer.json"];
const VOCABULARY_PAIR: [&str; 2] = ["merges.txt", "vocab.json"];
/// Each format, its single file and its index of shards, best first.
const WEIGHT_FILES: [(&str, &str, &str); 3] = [
    ("safetensors", "model.safetensors", "model.safetensors.index.json"),
    ("pytorch", "pytorch_model.bin", "pytorch_model.bin.index.json"),
    ("flax", "flax_model.msgpack", "flax_model.msgpack.index.json"),
];
const MAX_INDEX: u64 = 64 << 20;

/// What to fetch from a repository.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Want {
    /// One set of weights, with the configs and the tokenizer.
    Model {
        /// `safetensors`, `pytorch`, `flax`, `t5x`, `orbax` or `gguf`, preferred in that order, or `ipex-low-bit`.
        format: Option<String>,
        /// The step of a training run, in place of its newest.
        step: Option<u64>,
        /// A run's optimizer state too. Such a run is then preferred to the other formats.
        optimizer_state: bool,
        /// More names to fetch where the repository has them: those that the families read.
        side_files: Vec<&'static str>,
    },
    /// The tokenizer alone.
    Tokenizer,
}

/// One way to have the model.
pub(crate) enum Weights {
    /// For [`Want::Tokenizer`].
    None,
    Single(&'static str),
    /// The index, which names the shards.
    Sharded(&'static str),
    /// The files of a T5X step or an Orbax tree. Those that mark it finished come last.
    Run(Vec<String>),
    /// Its splits, or its one file.
    Gguf(Vec<String>),
}

impl Weights {
    /// The files to have before the weights themselves.
    pub(crate) fn side_files<'a>(&self, names: &'a Names, want: &Want) -> Vec<&'a str> {
        let among =
            |wanted: &[&str]| wanted.iter().filter_map(|name| names.get(*name)).map(String::as_str).collect::<Vec<_>>();
        let settings = match self {
            Self::Gguf(_) => return Vec::new(),
            Self::None => Vec::new(),
            Self::Single(_) => among(&MODEL_SETTINGS),
            Self::Sharded(index) => [among(&MODEL_SETTINGS), vec![*index]].concat(),
            Self::Run(_) => [among(&MODEL_SETTINGS[..2]), among(&RUN_SETTINGS)].concat(),
        };
        let mut vocabulary = vocabulary(names);
        if vocabulary.is_empty() && matches!(self, Self::Run(_)) {
            // A run's gin may give its vocabulary any name.
            vocabulary.extend(
                names.iter().map(String::as_str).filter(|name| name.ends_with(".model") && !name.contains('/')),
            );
        }
        // An adapter is small, and nothing can be said of the model without it.
        let has_adapter = settings.contains(&ADAPTER);
        let adapter = among(&ADAPTER_WEIGHTS).into_iter().take(has_adapter.into()).collect();
        let assets = names.iter().map(String::as_str).filter(|name| self.has_asset(name, want)).collect();
        let all = [settings, adapter, among(want.side_files()), assets, among(&TOKENIZER_SETTINGS), vocabulary];
        all.into_iter().flatten().collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Whether `name` is a family's side file at any depth of `assets/`, where openpi keeps its statistics. That folder
    /// is at the root, or in the step of these weights.
    fn has_asset(&self, name: &str, want: &Want) -> bool {
        let Some((owner, asset)) = name.split_once("assets/") else { return false };
        let is_own_step = || {
            owner.ends_with('/') && matches!(self, Self::Run(files) if files.iter().any(|file| file.starts_with(owner)))
        };
        let file = asset.rsplit('/').next().unwrap_or_default();
        want.side_files().contains(&file) && (owner.is_empty() || is_own_step())
    }

    /// Whether `snapshot` has any of them.
    pub(crate) fn are_begun(&self, snapshot: &Path) -> bool {
        self.files(snapshot).unwrap_or_default().iter().any(|file| snapshot.join(file).is_file())
    }

    /// The files that hold the tensors. The side files must be in `snapshot`.
    pub(crate) fn files(&self, snapshot: &Path) -> Outcome<Vec<String>> {
        Ok(match self {
            Self::None => Vec::new(),
            Self::Single(file) => vec![(*file).to_owned()],
            Self::Sharded(index) => shards(&snapshot.join(index)).ok_or_else(|| {
                Failure::other(message!(
                    "{index} does not name shards inside the repository; try another format with {}",
                    setting("format")
                ))
            })?,
            Self::Run(files) | Self::Gguf(files) => files.clone(),
        })
    }
}

impl Want {
    fn side_files(&self) -> &[&'static str] {
        if let Self::Model { side_files, .. } = self { side_files } else { &[] }
    }

    fn allows(&self, candidate: &str) -> bool {
        match self {
            Self::Tokenizer => false,
            Self::Model { step: Some(_), .. } if !matches!(candidate, "t5x" | "orbax") => false,
            Self::Model { format, .. } => match format.as_deref() {
                Some("ipex-low-bit") => matches!(candidate, "safetensors" | "pytorch"),
                format => format.is_none_or(|format| format == candidate),
            },
        }
    }
}

/// The sets of weights among `names` that would serve, best first. There is at least one.
pub(crate) fn candidates(repo: &str, names: &Names, want: &Want) -> Outcome<Vec<Weights>> {
    let Want::Model { format, step, optimizer_state, .. } = want else {
        return if vocabulary(names).is_empty() {
            Err(Failure::other(message!(
                "the repository has no tokenizer; give {} one that has, or a file",
                setting("tokenizer")
            )))
        } else {
            Ok(vec![Weights::None])
        };
    };
    let run = newest_run(names, want, *step, *optimizer_state).map(Weights::Run);
    let mut found = Vec::new();
    for (format, single, index) in WEIGHT_FILES {
        if want.allows(format) && !(*optimizer_state && run.is_some()) {
            found.extend(names.contains(single).then_some(Weights::Single(single)));
            found.extend(names.contains(index).then_some(Weights::Sharded(index)));
        }
    }
    found.extend(run);
    if found.is_empty() && names.contains(ADAPTER) {
        found.extend(ADAPTER_WEIGHTS.into_iter().find(|file| names.contains(*file)).map(Weights::Single));
    }
    if !found.is_empty() {
        return Ok(found);
    }
    let ggufs = names.iter().filter(|name| want.allows("gguf") && is_gguf(name));
    let ggufs = Vec::from_iter(ggufs.map(|name| splits(name).swap_remove(0)).collect::<Names>());
    Err(Failure::Other(match (&ggufs[..], step, format) {
        ([file], ..) => return Ok(vec![Weights::Gguf(splits(file))]),
        ([first, ..], ..) => {
            message!("there are several GGUF files ({}); pick one, as in {repo}/{first}", list(&ggufs))
        }
        (_, Some(step), _) => match &Vec::from_iter(steps(names))[..] {
            [] => message!("the repository has no training run to take a step from; leave out {}", setting("step")),
            steps => {
                message!("the repository has no finished step {step}; give {} one of {}", setting("step"), list(steps))
            }
        },
        (_, _, Some(format)) => {
            message!("no {format} weights were found in the repository; leave out {}", setting("format"))
        }
        _ => message!(
            "no safetensors, PyTorch, Flax, T5X, Orbax or GGUF weights were found in the repository; check its name, \
             or download it and give the path of the checkpoint"
        ),
    }))
}

/// The files of the tokenizer's vocabulary, if `names` has all that it takes.
pub(crate) fn vocabulary(names: &Names) -> Vec<&'static str> {
    let mut found: Vec<_> = VOCABULARIES.into_iter().filter(|name| names.contains(*name)).collect();
    if found.is_empty() && VOCABULARY_PAIR.iter().all(|name| names.contains(*name)) {
        found.extend(VOCABULARY_PAIR);
    }
    found
}

/// The names to try for weights where there is no listing, best first.
pub(crate) fn usual_weights(want: &Want) -> impl Iterator<Item = &'static str> {
    WEIGHT_FILES.into_iter().filter(|(format, ..)| want.allows(format)).flat_map(|(_, single, index)| [single, index])
}

/// The other names to try where there is no listing.
pub(crate) fn usual_side_files(want: &Want) -> BTreeSet<&'static str> {
    let usual = MODEL_SETTINGS.into_iter().chain(TOKENIZER_SETTINGS).chain(VOCABULARIES).chain(VOCABULARY_PAIR);
    usual.chain(want.side_files().iter().copied()).collect()
}

fn steps(names: &Names) -> BTreeSet<u64> {
    names.iter().filter_map(|name| Some(t5x::step_of(name)?.0)).chain(orbax::steps(names)).collect()
}

/// A T5X run may have changed to Orbax on its way.
fn newest_run(names: &Names, want: &Want, step: Option<u64>, optimizer_state: bool) -> Option<Vec<String>> {
    let native = t5x::files(names, step, optimizer_state).filter(|_| want.allows("t5x"));
    let native_step = native.as_ref().and_then(|files| Some(t5x::step_of(files.last()?)?.0));
    let tree = orbax::choose(names, step).filter(|tree| tree.step >= native_step);
    tree.filter(|_| want.allows("t5x") || want.allows("orbax"))
        .map(|tree| tree.files(names, optimizer_state))
        .or(native)
}

fn shards(index: &Path) -> Option<Vec<String>> {
    let index: Value = serde_json::from_reader(BufReader::new(File::open(index).ok()?.take(MAX_INDEX))).ok()?;
    let files = index["weight_map"].as_object()?.values().map(|file| file.as_str().filter(|file| stays_inside(file)));
    let files: BTreeSet<_> = files.collect::<Option<_>>()?;
    (!files.is_empty()).then(|| files.into_iter().map(str::to_owned).collect())
}

fn list(items: &[impl ToString]) -> String {
    const SHOWN: usize = 30;
    let more = (items.len() > SHOWN).then(|| "…".to_owned());
    items.iter().take(SHOWN).map(ToString::to_string).chain(more).collect::<Vec<_>>().join(", ")
}
