//! State dicts as training leaves them: under the names of wrappers, and without the second copy of a tied matrix.

use std::collections::{HashMap, HashSet};

use relume_formats::Checkpoint;

use super::config::model_type;
use super::recognised::Recognised;

/// What `torch.compile`, FSDP and activation checkpointing put before any module that they wrap.
const WRAPPERS: [&str; 3] = ["_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module."];
/// As in DeepSpeed's `module._forward_module.` around a Lightning module's attribute.
const MOST_SCOPES: usize = 4;

const HEAD: &str = "lm_head.weight";
const EMBEDDINGS: [&str; 3] = ["model.embed_tokens.weight", "embed_tokens.weight", "shared.weight"];

/// Stored names, and what a family is to see in their place.
type Renaming = HashMap<String, String>;

/// Recognises a checkpoint under the names that leave the fewest parameters missing. Its tensors keep their own.
pub fn recognise(
    checkpoint: &mut Checkpoint,
    as_named: impl Fn(&mut Checkpoint) -> Option<Recognised>,
) -> Option<Recognised> {
    let mut best = as_named(checkpoint);
    // A type that no family claims is refused by its name.
    let mut fewest = match &best {
        Some(found) => missing(found, checkpoint),
        None if model_type(checkpoint).is_some() => usize::MAX - 1,
        None => usize::MAX,
    };
    if fewest == 0 {
        return best;
    }
    for renaming in renamings(checkpoint) {
        let Some(mut renamed) = checkpoint.renamed(&renaming) else { continue };
        let Some(mut found) = as_named(&mut renamed).filter(|found| places_most(found, &renamed)) else { continue };
        if missing(&found, &renamed) >= fewest {
            continue;
        }
        fewest = missing(&found, &renamed);
        let stored: Renaming = renaming.into_iter().map(|(own, seen)| (seen, own)).collect();
        if let Some(naming) = found.model.as_mut().map(|model| &mut model.naming) {
            let names = naming.parameters.iter_mut().map(|parameter| &mut parameter.stored.name);
            for name in names.chain(&mut naming.unused) {
                stored.get(name).into_iter().for_each(|own| name.clone_from(own));
            }
        }
        // Recognising gives unshaped tensors their shapes.
        *checkpoint = renamed.renamed(&stored).expect("the stored names are distinct");
        best = Some(found);
        if fewest == 0 {
            break;
        }
    }
    best
}

/// Without a whole config, that is any number.
fn missing(found: &Recognised, checkpoint: &Checkpoint) -> usize {
    let present: HashSet<_> = checkpoint.parameters().map(|tensor| &*tensor.name).collect();
    match found.model {
        Some(_) => found.parameters().filter(|(.., stored)| !present.contains(stored)).count(),
        None => usize::MAX - 1,
    }
}

/// A damaged T5 without the scope `decoder.` would pass for a whole encoder.
fn places_most(found: &Recognised, checkpoint: &Checkpoint) -> bool {
    let placed: HashSet<_> = found.parameters().map(|(.., stored)| stored).collect();
    found.model.is_none() || 2 * placed.len() > checkpoint.parameters().count()
}

/// Without the wrappers, and then without each further scope that most parameters are in.
fn renamings(checkpoint: &Checkpoint) -> Vec<Renaming> {
    let of_adapter: HashSet<_> = checkpoint.adapter.iter().flat_map(|adapter| &adapter.tensors).collect();
    let own = checkpoint.parameters().map(|tensor| &tensor.name).filter(|name| !of_adapter.contains(name));
    let unwrapped = |name: &String| WRAPPERS.iter().fold(name.clone(), |name, wrapper| name.replace(wrapper, ""));
    let mut names: Renaming = own.map(|name| (name.clone(), unwrapped(name))).collect();
    let lacks_embedding = !names.values().any(|name| EMBEDDINGS.iter().any(|embedding| name.ends_with(embedding)));

    let mut all = Vec::new();
    for _ in 0..=MOST_SCOPES {
        all.extend(names.iter().any(|(own, seen)| own != seen).then(|| names.clone()));
        if let Some((head, _)) = names.iter().find(|(_, seen)| lacks_embedding && *seen == HEAD) {
            all.extend(EMBEDDINGS.map(|embedding| {
                names.clone().into_iter().chain([(head.clone(), embedding.into())]).collect::<Renaming>()
            }));
        }
        let Some(scope) = commonest_scope(&names) else { break };
        names.values_mut().filter(|seen| seen.starts_with(&scope)).for_each(|seen| drop(seen.drain(..scope.len())));
    }
    all
}

fn commonest_scope(names: &Renaming) -> Option<String> {
    let mut counts = HashMap::<&str, usize>::new();
    for (scope, _) in names.values().filter_map(|name| name.split_once('.')) {
        *counts.entry(scope).or_default() += 1;
    }
    counts.into_iter().find(|&(_, count)| 2 * count > names.len()).map(|(scope, _)| format!("{scope}."))
}
