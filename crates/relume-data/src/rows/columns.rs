//! Which column, or key, holds the prompt and which the target.

use std::sync::Arc;

use relume_diagnostic::{Diagnostic, Result, message, setting};

use super::template::Template;
use super::{LONE_NAME, Layout, Record};

const PROMPT_NAMES: [&str; 7] = ["prompt", "input", "inputs", "text", "source", "question", "instruction"];
const TARGET_NAMES: [&str; 5] = ["target", "targets", "output", "answer", "completion"];
/// Where targets are needed, and no column has a name of those above.
const REFERENCE_NAMES: [&str; 4] = ["label", "labels", "reference", "expected"];

/// The columns to read, in any letter case. Where one is `None`, it is found by its usual names.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Columns {
    /// The name of the prompts' column, or its number from 1 in a table without a header.
    pub prompt: Option<String>,
    /// The name or number of the targets' column.
    pub target: Option<String>,
    /// Builds each prompt from columns, as in `Classify: {Message}`. `{{` and `}}` are braces.
    pub template: Option<String>,
    pub(super) parsed: Option<Arc<Template>>,
    pub(super) reads_chats: bool,
    pub(super) keeps_cells: bool,
    pub(super) references: References,
}

/// When a column with one of the [`REFERENCE_NAMES`] holds the targets.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum References {
    #[default]
    Never,
    /// Only if the prompts were found by a name that asks for an answer, which `text` does not.
    ButNotOfTexts,
    Always,
}

/// Positions among the names of a header or an object.
pub(super) struct Choice {
    /// The prompt's, or one for each field of the template.
    pub prompt: Vec<usize>,
    pub target: Option<usize>,
    template: Option<Arc<Template>>,
}

impl Choice {
    /// `kind` is `column` or `key`.
    pub(super) fn layout(&self, kind: &str, names: &[&str]) -> Layout {
        Layout {
            may_have_targets: names.len() > 1 && !fits(names[self.prompt[0]], Some("text"), &[]),
            names: names.iter().map(|name| name.trim_start().into()).collect(),
            ..self.described(|at| format!("the {kind} {:?}", names[at].trim()))
        }
    }

    pub(super) fn described(&self, describe: impl Fn(usize) -> String) -> Layout {
        let mut prompt = self.prompt.clone();
        prompt.sort_unstable();
        prompt.dedup();
        let prompt_column = Some(Vec::from_iter(prompt.into_iter().map(&describe)).join(" and "));
        Layout { prompt_column, target_column: self.target.map(describe), ..Layout::default() }
    }

    /// Every position that is read.
    pub(super) fn positions(&self) -> impl Iterator<Item = usize> {
        self.prompt.iter().copied().chain(self.target)
    }

    /// `cell` gives the text at a position.
    pub(super) fn record(&self, line: usize, cell: impl Fn(usize) -> Result<String>) -> Result<Record> {
        let cells = self.prompt.iter().map(|&at| cell(at)).collect::<Result<Vec<_>>>()?;
        let target = self.target.map(&cell).transpose()?;
        // A template's own words do not make a prompt of a row that is empty.
        match self.template.as_ref().filter(|_| cells.iter().any(|cell| !cell.trim().is_empty())) {
            Some(template) => {
                let (prompt, longest) = template.fill(&cells);
                Ok(Record { longest, ..Record::new(line, &prompt, target.as_deref())? })
            }
            None => Record::new(line, &cells[0], target.as_deref()),
        }
    }
}

impl Columns {
    /// A copy in which a column such as `label` or `reference` may hold the targets too.
    pub fn needing_targets(&self) -> Self {
        Self { references: References::Always, ..self.clone() }
    }

    /// With its template parsed.
    pub(super) fn checked(&self) -> Result<Self> {
        if self.template.is_some() && self.prompt.is_some() {
            let cause = message!("names its own columns; leave out {}", setting("column"));
            return Err(Diagnostic::of_setting(setting("template"), cause));
        }
        Ok(Self { parsed: self.template.as_deref().map(Template::parse).transpose()?.map(Arc::new), ..self.clone() })
    }

    /// A shell leaves `\n` as it is, and a model would silently read that.
    pub(super) fn backslash_warning(&self) -> Option<Diagnostic> {
        self.template.as_ref().filter(|template| template.contains("\\n") && !template.contains('\n')).map(|_| {
            Diagnostic::warning(message!("{} has \\n, which is a backslash and an n", setting("template")))
                .remedy("for a line end, write a real one, as bash does for $'a\\nb'")
        })
    }

    pub(super) fn has_given_prompt(&self) -> bool {
        self.prompt.is_some() || self.template.is_some()
    }

    /// The names or numbers that were given for the prompt.
    fn given(&self) -> &[String] {
        self.parsed.as_ref().map_or(self.prompt.as_slice(), |template| &template.fields)
    }

    /// Whether `name` could head the prompts.
    pub(super) fn names_prompt(&self, name: &str) -> bool {
        match self.given() {
            [] => fits(name, None, &PROMPT_NAMES),
            given => given.iter().any(|wanted| fits(name, Some(wanted), &[])),
        }
    }

    /// Whether `name` could head the targets.
    pub(super) fn names_target(&self, name: &str) -> bool {
        fits(name, self.target.as_deref(), &TARGET_NAMES)
    }

    pub(super) fn choose(&self, names: &[&str]) -> Result<Choice> {
        // A column that was named for one role is not guessed for the other.
        let named_target = self.target.as_deref().map(|wanted| pick(names, Some(wanted), &Role::TARGET, &[]));
        let named_target = named_target.transpose()?.flatten();
        let role = if self.parsed.is_some() { &Role::FIELD } else { &Role::PROMPT };
        let find = |wanted: Option<&str>| {
            pick(names, wanted, role, named_target.as_slice())?
                .ok_or_else(|| role.ask(format!("no column among {} has a usual name for prompts", list(names))))
        };
        let prompt = match self.given() {
            [] => vec![find(None)?],
            given => given.iter().map(|wanted| find(Some(wanted))).collect::<Result<_>>()?,
        };
        let mut target = named_target;
        let takes_references = match self.references {
            References::Never => false,
            References::ButNotOfTexts => !self.has_given_prompt() && !fits(names[prompt[0]], Some("text"), &[]),
            References::Always => true,
        };
        for role in [&Role::TARGET].into_iter().chain(takes_references.then_some(&Role::REFERENCE)) {
            if target.is_none() {
                target = pick(names, None, role, &prompt)?;
            }
        }
        Ok(Choice { prompt, target, template: self.parsed.clone() })
    }

    /// For a row that is only a text. A template may call it by any usual name, or by its number.
    pub(super) fn choose_lone(&self) -> Result<Choice> {
        let fields = self.parsed.as_ref().map_or(&[][..], |template| &template.fields);
        if let Some(other) = fields.iter().find(|field| *field != "1" && !fits(field, None, &PROMPT_NAMES)) {
            return Err(Role::FIELD.ask(format!("there is no column {other:?} among {LONE_NAME:?}")));
        }
        Ok(Choice { prompt: vec![0; fields.len().max(1)], target: None, template: self.parsed.clone() })
    }

    /// Columns given by number, from 1, for a table without a header.
    pub(super) fn by_number(&self) -> Option<Choice> {
        let position = |number: &String| number.parse::<usize>().ok()?.checked_sub(1);
        let target = match &self.target {
            Some(number) => Some(position(number)?),
            None => None,
        };
        let prompt: Vec<_> = self.given().iter().map(position).collect::<Option<_>>()?;
        (!prompt.is_empty()).then(|| Choice { prompt, target, template: self.parsed.clone() })
    }
}

struct Role {
    noun: &'static str,
    setting: &'static str,
    usual: &'static [&'static str],
}

impl Role {
    const PROMPT: Self = Self { noun: "prompt", setting: "column", usual: &PROMPT_NAMES };
    const FIELD: Self = Self { setting: "template", ..Self::PROMPT };
    const TARGET: Self = Self { noun: "target", setting: "target_column", usual: &TARGET_NAMES };
    const REFERENCE: Self = Self { usual: &REFERENCE_NAMES, ..Self::TARGET };

    fn ask(&self, cause: String) -> Diagnostic {
        Diagnostic::file(cause).remedy(message!("name one with {}", setting(self.setting)))
    }
}

fn fits(name: &str, wanted: Option<&str>, usual: &[&str]) -> bool {
    let name = name.trim().to_lowercase();
    wanted.map_or_else(|| usual.contains(&name.as_str()), |wanted| wanted.trim().to_lowercase() == name)
}

fn pick(names: &[&str], wanted: Option<&str>, role: &Role, taken: &[usize]) -> Result<Option<usize>> {
    let Role { noun, usual, .. } = role;
    let free = |at: &usize| wanted.is_some() || !taken.contains(at);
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
