//! Joins an adapter to a family's parameters. It names them as transformers or GGUF does, whatever holds the base.

use std::collections::{BTreeSet, HashMap};

use relume_diagnostic::{Diagnostic, Result};
use relume_formats::{Adapter, Checkpoint, Format};
use serde::Serialize;

use super::config::check;
use super::family::Spec;
use super::layout::{LowRank, Stored};
use super::lora::{Effect, Factor, Update, updates};
use super::naming::{Naming, Parameter, Role, shape_of};

/// What an adapter changes.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct AdapterReport {
    /// The file of its tensors.
    pub path: String,
    /// The model that it says it was trained on.
    pub base: Option<String>,
    /// The ranks of its factors.
    pub ranks: BTreeSet<usize>,
    /// The kinds of module that have factors, such as `q_proj`.
    pub modules: BTreeSet<String>,
    /// The tensors that it replaces whole.
    pub replaced: Vec<String>,
}

impl AdapterReport {
    /// Describes the checkpoint's adapter, if it has one, as far as that can be read.
    pub fn of(checkpoint: &Checkpoint) -> Option<Self> {
        let adapter = checkpoint.adapter.as_ref()?;
        let (path, base) = (adapter.path.display().to_string(), adapter.base().map(String::from));
        let mut report = Self { path, base, ..Self::default() };
        for Update { target, effect } in updates(adapter, checkpoint).unwrap_or_default() {
            if let Effect::Factors { rank, .. } = effect {
                report.ranks.insert(rank);
                report.modules.extend(target.rsplit('.').nth(1).map(String::from));
            } else {
                report.replaced.push(target);
            }
        }
        Some(report)
    }
}

/// The rows of an embedding that the adapter brings, which are more than the base's if a fine-tune added tokens.
pub fn vocabulary(checkpoint: &Checkpoint) -> Option<usize> {
    let is_embedding = |name: &&String| {
        ["embed_tokens.weight", "shared.weight"].iter().any(|end| name.replace(".base_layer.", ".").ends_with(end))
    };
    shape_of(checkpoint, checkpoint.adapter.as_ref()?.tensors.iter().find(is_embedding)?)?.first().copied()
}

/// Gives the parameters of `naming` their factors and replacements. An error names the adapter.
pub fn adapt(adapter: &Adapter, checkpoint: &Checkpoint, spec: &mut dyn Spec, naming: &mut Naming) -> Result<()> {
    let mut namings =
        spec.adapter_namings(if adapter.is_gguf { Format::Gguf } else { Format::Safetensors }, checkpoint);
    let fault = |cause| Diagnostic::at(&adapter.path, cause);
    check(!namings.is_empty(), "this family takes no adapter").map_err(fault)?;
    if adapter.is_gguf == (checkpoint.format == Format::Gguf) {
        // An adapter that was trained on older names has those.
        namings.push(naming.clone());
    }
    let mut targets = HashMap::<&str, Vec<&Parameter>>::new();
    for parameter in namings.iter().flat_map(|naming| &naming.parameters) {
        let parts = targets.entry(&parameter.stored.name).or_default();
        let is_tied_head = parameter.role == Role::Head && !parts.is_empty();
        if !is_tied_head && parts.iter().all(|known| known.name != parameter.name) {
            parts.push(parameter);
        }
    }

    let was_tied = naming.is_tied();
    let mut all = updates(adapter, checkpoint).map_err(fault)?;
    // The embedding first, so that a head of the adapter's own outlasts the one that follows it.
    all.sort_by_key(|update| targets.get(&*update.target).is_none_or(|parts| parts[0].role != Role::Embedding));
    for Update { mut target, effect } in all {
        if naming.ignored_scopes.iter().any(|scope| target.contains(scope)) {
            continue;
        }
        if let [first, ..] = naming.shared_embedding
            && naming.shared_embedding.contains(&&*target)
        {
            let cause =
                format!("it trains {target} apart from the modules that share it, which relume does not implement");
            check(matches!(effect, Effect::Replaces { is_copy: false, .. }), cause).map_err(fault)?;
            target = (*first).into();
        }
        let stranger =
            || fault(format!("it changes {target}, which this model lacks; is it another model's adapter?").into());
        for part in targets.get(&*target).ok_or_else(stranger)? {
            let follows =
                was_tied && part.role == Role::Embedding && matches!(effect, Effect::Replaces { is_copy: false, .. });
            for own in
                naming.parameters.iter_mut().filter(|own| own.name == part.name || (follows && own.role == Role::Head))
            {
                naming.unused.extend(
                    apply(&effect, part, own, naming.folded.get(&part.name).copied(), checkpoint).map_err(fault)?,
                );
            }
        }
    }
    naming.unused.extend(adapter.tensors.iter().cloned());
    if was_tied && !naming.is_tied() {
        spec.untie();
    }
    Ok(())
}

/// `part` is the parameter as the adapter's framework stores it. Returns the tensor that is replaced, if one is.
fn apply(
    effect: &Effect,
    part: &Parameter,
    own: &mut Parameter,
    folded: Option<f32>,
    checkpoint: &Checkpoint,
) -> Result<Option<String>> {
    let fitted = |stored: Stored| match shape_of(checkpoint, &stored.name) {
        Some(found) if found == stored.shape => Ok(stored),
        found => Err(Diagnostic::file(format!(
            "{} is {:?}, but this model wants {:?}",
            stored.name,
            found.unwrap_or_default(),
            stored.shape
        ))
        .remedy("check that the adapter is this model's")),
    };
    match (effect, &part.stored.shape[..]) {
        (Effect::Replaces { tensor, .. }, _) => {
            let cause =
                format!("it replaces {}, which this file holds in another form than the original", part.stored.name);
            check(
                folded.is_none() && part.shape == own.shape,
                Diagnostic::file(cause).remedy("use the original as the base"),
            )?;
            let stored = fitted(Stored { name: tensor.clone(), ..part.stored.clone() })?;
            Ok(Some(std::mem::replace(&mut own.stored, stored).name))
        }
        (&Effect::Factors { ref inputs, ref outputs, rank, scale }, &[rows, columns])
            if own.role != Role::Values && !part.stored.transposed =>
        {
            check(own.low_rank.is_none(), format!("{} has LoRA's factors already", part.stored.name))?;
            let stored = |Factor { tensor, transposed }: &Factor, shape: [usize; 2]| {
                fitted(if *transposed { Stored::transposed(tensor, &shape) } else { Stored::plain(tensor, &shape) })
            };
            // B's rows are fused and ordered as the matrix's are.
            let b = stored(outputs, [rows, rank])?.then(part.stored.steps.clone());
            own.low_rank = Some(LowRank {
                a: stored(inputs, [rank, columns])?,
                b,
                rank,
                scale: scale * folded.unwrap_or(1.0),
                shape: [part.shape[0], part.shape[1]],
            });
            Ok(None)
        }
        _ => Err(format!("it has factors for {}, which is not a linear layer", part.stored.name).into()),
    }
}
