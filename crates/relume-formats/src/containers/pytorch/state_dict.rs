//! Finding the tensors among the objects of a pickle.

use super::Storages;
use super::view::View;
use crate::encodings::pickle::{Id, Object, Pickle};
use crate::encodings::tree;
use crate::error::Parsed;
use crate::files::map::MappedFile;
use crate::{StoredTensor, limits};

/// The keys under which training scripts put the model, beside the optimizer.
const WRAPPERS: [&str; 4] = ["state_dict", "model_state_dict", "model", "module"];

/// The model's tensors under their own names, then any around them as training state.
pub fn tensors(file: &MappedFile, pickle: &Pickle, storages: &Storages) -> Parsed<Vec<StoredTensor>> {
    if pickle.entries(pickle.root).is_none() {
        let found = describe(pickle, pickle.root);
        return Err(format!("it holds {found} and not a state dict; save the model's state_dict() instead"));
    }
    let mut model = pickle.root;
    for _ in 0..WRAPPERS.len() {
        model = wrapped(pickle, model).unwrap_or(model);
    }
    let mut walk = Walk { file, pickle, storages, model, is_state: false, visits: 0, tensors: Vec::new() };
    walk.visit("", model, 0)?;
    walk.is_state = true;
    walk.visit("", pickle.root, 0)?;
    Ok(walk.tensors)
}

/// The state dict within `outer`. A dict of settings under the same key is not one.
fn wrapped(pickle: &Pickle, outer: Id) -> Option<Id> {
    let has_tensors =
        |id| pickle.entries(id).is_some_and(|mut all| all.any(|[_, id]| View::parse(pickle, id).is_some()));
    let inner = |id| WRAPPERS.iter().filter_map(move |key| pickle.get(id, key));
    inner(outer).find(|&id| has_tensors(id) || inner(id).any(has_tensors))
}

fn describe(pickle: &Pickle, id: Id) -> String {
    let source = if let Object::Call { function, .. } = pickle[id] { function } else { id };
    match pickle.global(source) {
        Some((module, name)) => format!("an object from {:?}", format!("{module:.100}.{name:.100}")),
        None => "a Python object".into(),
    }
}

struct Walk<'a> {
    file: &'a MappedFile,
    pickle: &'a Pickle<'a>,
    storages: &'a Storages<'a>,
    model: Id,
    is_state: bool,
    visits: usize,
    tensors: Vec<StoredTensor>,
}

impl Walk<'_> {
    fn visit(&mut self, path: &str, id: Id, depth: usize) -> Parsed<()> {
        let pickle = self.pickle;
        self.visits += 1;
        if depth > limits::DEPTH || self.visits > limits::VALUES {
            return Err("its objects contain themselves, or are too deep or too many for a checkpoint".into());
        }
        if self.is_state && id == self.model {
            return Ok(());
        }
        if let Some(view) = View::parse(pickle, id) {
            let tensor = view.locate(path, self.file, self.storages)?;
            return tree::push(&mut self.tensors, StoredTensor { is_state: self.is_state, ..tensor });
        }
        if let Some(entries) = pickle.entries(id) {
            for (index, [key, child]) in entries.enumerate() {
                let path = match pickle[key] {
                    Object::Text(key) => tree::join(path, key)?,
                    Object::Int(key) => tree::join(path, &key.to_string())?,
                    _ => tree::join(path, &format!("#{index}"))?,
                };
                self.visit(&path, child, depth + 1)?;
            }
            return Ok(());
        }
        match &pickle[id] {
            Object::Sequence(items) => (items.iter().enumerate())
                .try_for_each(|(index, &child)| self.visit(&tree::join(path, &index.to_string())?, child, depth + 1)),
            // Among the parameters this may be weights in a form unknown here, so it cannot be passed over.
            Object::Call { .. } | Object::Persistent(_) if !self.is_state => {
                Err(format!("{path:?} is {}, and only plain tensors are read from a pickle", describe(pickle, id)))
            }
            _ => Ok(()),
        }
    }
}
