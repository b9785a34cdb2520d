//! Which column, or key, holds the prompt and which the target.

use relume_diagnostic::{Diagnostic, Result, message, setting};

use super::Layout;

const PROMPT_NAMES: [&str; 7] = ["prompt", "input", "inputs", "text", "source", "question", "instruction"];
const TARGET_NAMES: [&str; 5] = ["target", "targets", "output", "answer", "completion"];

/// The columns to read, in any letter case. Where one is `None`, it is found by its usual names.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Columns {
    /// The name of the prompts' column, or its number from 1 in a table without a header.
    pub prompt: Option<String>,
    /// The name or number of the targets' column.
    pub target: Option<String>,
    pub(super) reads_chats: bool,
}

/// Positions among the names of a header or an object.
pub(super) struct Choice {
    pub prompt: usize,
    pub target: Option<usize>,
}

impl Choice {
    /// `kind` is `column` or `key`.
    pub(super) fn layout(&self, kind: &str, names: &[&str]) -> Layout {
        let describe = |at: usize| format!("the {kind} {:?}", names[at].trim());
        Layout {
            prompt_column: Some(describe(self.prompt)),
            target_column: self.target.map(describe),
            may_have_targets: names.len() > 1 && !fits(names[self.prompt], Some("text"), &[]),
            ..Layout::default()
        }
    }
}

impl Columns {
    /// Whether `name` could head the prompts.
    pub(super) fn names_prompt(&self, name: &str) -> bool {
        fits(name, self.prompt.as_deref(), &PROMPT_NAMES)
    }

    /// Whether `name` could head the targets.
    pub(super) fn names_target(&self, name: &str) -> bool {
        fits(name, self.target.as_deref(), &TARGET_NAMES)
    }

    pub(super) fn choose(&self, names: &[&str]) -> Result<Choice> {
        // A column that was named for one role is not guessed for the other.
        let named_target = self.target.as_deref().map(|wanted| pick(names, Some(wanted), Role::TARGET, None));
        let named_target = named_target.transpose()?.flatten();
        let prompt = pick(names, self.prompt.as_deref(), Role::PROMPT, named_target)?
            .ok_or_else(|| Role::PROMPT.ask(format!("no column among {} has a usual name for prompts", list(names))))?;
        let target = if named_target.is_some() { named_target } else { pick(names, None, Role::TARGET, Some(prompt))? };
        Ok(Choice { prompt, target })
    }

    /// Columns given by number, from 1, for a table without a header.
    pub(super) fn by_number(&self) -> Option<Choice> {
        let position = |number: &String| number.parse::<usize>().ok()?.checked_sub(1);
        let target = match &self.target {
            Some(number) => Some(position(number)?),
            None => None,
        };
        Some(Choice { prompt: position(self.prompt.as_ref()?)?, target })
    }
}

struct Role {
    noun: &'static str,
    setting: &'static str,
    usual: &'static [&'static str],
}

impl Role {
    const PROMPT: Self = Self { noun: "prompt", setting: "column", usual: &PROMPT_NAMES };
    const TARGET: Self = Self { noun: "target", setting: "target_column", usual: &TARGET_NAMES };

    fn ask(&self, cause: String) -> Diagnostic {
        Diagnostic::file(cause).remedy(message!("name one with {}", setting(self.setting)))
    }
}

fn fits(name: &str, wanted: Option<&str>, usual: &[&str]) -> bool {
    let name = name.trim().to_lowercase();
    wanted.map_or_else(|| usual.contains(&name.as_str()), |wanted| wanted.trim().to_lowercase() == name)
}

fn pick(names: &[&str], wanted: Option<&str>, role: Role, taken: Option<usize>) -> Result<Option<usize>> {
    let Role { noun, usual, .. } = role;
    let free = |at: &usize| wanted.is_some() || Some(*at) != taken;
    let mut found: Vec<_> = (0..names.len()).filter(free).filter(|&at| fits(names[at], wanted, usual)).collect();
    if found.iter().any(|&at| Some(names[at]) == wanted) {
        found.retain(|&at| Some(names[at]) == wanted);
    }
    match (&found[..], wanted) {
        ([at], _) => Ok(Some(*at)),
        ([], None) => Ok(None),
        ([], Some(wanted)) => Err(role.ask(format!("there is no column {wanted:?} among {}", list(names)))),
        (_, Some(wanted)) => {
            Err(Diagnostic::file(format!("several columns are called {wanted:?}")).remedy("rename all but one"))
        }
        (_, None) => Err(role.ask(format!("more than one column among {} could be the {noun}", list(names)))),
    }
}

fn list(names: &[&str]) -> String {
    const SHOWN: usize = 16;
    let mut quoted: Vec<_> = names.iter().take(SHOWN).map(|name| format!("\"{name:.40}\"")).collect();
    quoted.extend((names.len() > SHOWN).then(|| "…".to_owned()));
    quoted.join(", ")
}
