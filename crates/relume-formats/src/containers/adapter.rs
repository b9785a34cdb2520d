//! PEFT's adapters, which transformers applies if they lie in a model's folder. They are recognised to be refused.

use std::path::Path;

use relume_diagnostic::Diagnostic;

use crate::files::paths::{is_present, name};

const FILES: [&str; 3] = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"];
const MERGE: &str = "merge it into its base with PEFT's merge_and_unload()";

/// Why the `weights` are not the whole model, if an adapter lies beside them.
pub fn beside(weights: &Path, folder: &Path) -> Option<Diagnostic> {
    let file = FILES.iter().map(|file| folder.join(file)).find(|file| is_present(file));
    let file = file.filter(|_| !FILES.contains(&&*name(weights)))?;
    let cause = "this PEFT adapter changes the model beside it, and relume does not apply adapters";
    Some(Diagnostic::at(file, cause).remedy(format!("{MERGE}, or move the adapter_* files away to use the base alone")))
}

/// Why a folder without weights is no model, if it holds an adapter.
pub fn alone(folder: &Path) -> Option<Diagnostic> {
    let has_adapter = FILES.iter().any(|file| is_present(&folder.join(file)));
    has_adapter.then(|| Diagnostic::file("it holds a PEFT adapter, which relume does not apply").remedy(MERGE))
}
