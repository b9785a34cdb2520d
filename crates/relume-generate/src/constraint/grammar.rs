//! Compiles a grammar, to see that it is sound or for one model's vocabulary.

use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::derivre::RegexBuilder;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob};
use llguidance::{Matcher, ParserFactory};
use relume_diagnostic::{Diagnostic, Result, setting};

use super::lark;
use super::vocabulary::Vocabulary;
use crate::{GenerateOptions, Generator};

/// The compiler recurses along a schema's references. This holds the longest chain that a schema has room for.
const STACK_BYTES: usize = 512 << 20;

/// A grammar over a model's tokens.
pub struct Grammar {
    pub(super) vocabulary: Arc<Vocabulary>,
    source: String,
    /// Before the leading space.
    pub(super) matcher: Matcher,
    /// The tokens with which an answer can start, with that space or without.
    pub(super) first_tokens: SimpleVob,
}

/// The grammar that a constraint or a set of tools was last compiled into.
#[derive(Default)]
pub struct Memo(Mutex<Option<Arc<Grammar>>>);

impl Grammar {
    /// `None` if the options leave the answer free.
    pub fn of(model: &Generator<'_>, options: &GenerateOptions) -> Result<Option<Arc<Self>>> {
        let (constraint, tools) = (options.constraint.as_ref(), options.tools.as_ref());
        let (name, memo) = match (tools, constraint) {
            (Some(tools), _) => ("tools", tools.memo()),
            (_, Some(constraint)) => (constraint.setting(), &*constraint.memo),
            _ => return Ok(None),
        };
        let vocabulary = model.constraint_vocabulary.get(model)?;
        let source = lark::source(vocabulary, constraint, tools)?;
        let mut last = memo.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !last.as_ref().is_some_and(|last| Arc::ptr_eq(&last.vocabulary, vocabulary) && last.source == source) {
            let grammar =
                Self::new(vocabulary, source).map_err(|cause| Diagnostic::of_setting(setting(name), cause))?;
            *last = Some(Arc::new(grammar));
        }
        Ok(last.clone())
    }

    fn new(vocabulary: &Arc<Vocabulary>, source: String) -> Result<Self> {
        let unspellable = || {
            Diagnostic::input("allows no answer that the model's vocabulary can spell")
                .remedy("change it, or use another model")
        };
        // The grammar is sound, so what fails within a smaller alphabet fails for that.
        let is_narrow = vocabulary.alphabet.pattern(|_| true).is_some();
        let matcher =
            compile(&vocabulary.factory, &source).map_err(|error| if is_narrow { unspellable() } else { error })?;

        let (mut with_space, mut without) = (matcher.clone(), matcher.clone());
        let mut first_tokens = with_space.compute_mask().map_err(|_| unspellable())?;
        if let Ok(mask) = without.consume_token(vocabulary.space).and_then(|()| without.compute_mask_or_eos()) {
            mask.iter()
                .filter(|&id| !vocabulary.bytes(id).starts_with(b" "))
                .for_each(|id| first_tokens.allow_token(id));
        }
        if first_tokens.iter().all(|id| vocabulary.bytes(id) == b" ") && without.is_error() {
            return Err(unspellable());
        }
        Ok(Self { vocabulary: vocabulary.clone(), source, matcher, first_tokens })
    }

    /// The special tokens that a guided answer shows, with their texts.
    pub fn shown_tokens(&self) -> &[(u32, String)] {
        &self.vocabulary.tool_tokens
    }

    pub fn tool_format(&self) -> &relume_text::ToolFormat {
        &self.vocabulary.tool_format
    }
}

/// Whether a grammar is sound, whatever the model. The error continues the name of a setting.
pub fn check(source: &str) -> Result<()> {
    static BYTES: LazyLock<ParserFactory> = LazyLock::new(|| {
        let factory = ParserFactory::new(&ApproximateTokEnv::single_byte_env(), Default::default(), &[]);
        let mut factory = factory.expect("it has no slices to compile");
        factory.quiet().limits_mut().verbose_errors = false;
        factory
    });
    compile(&BYTES, source).map(drop)
}

pub fn check_regex(pattern: &str) -> Result<()> {
    RegexBuilder::new().mk_regex(pattern).map_err(|error| unusable(&error.to_string()))?;
    check(&format!("start: {}", lark::regex(pattern)))
}

fn compile(factory: &ParserFactory, source: &str) -> Result<Matcher> {
    let compile =
        || factory.create_parser(TopLevelGrammar::from_lark(source.into())).map_err(|error| error.to_string());
    let parser = thread::scope(|scope| {
        thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile).ok()?.join().ok()
    });
    let parser =
        parser.unwrap_or_else(|| Err("the compiler could not run".into())).map_err(|error| unusable(&error))?;
    Ok(Matcher::new(Ok(parser)))
}

/// llguidance's message, without the places and the quotations of a grammar that the user never saw.
pub(super) fn explanation(error: &str) -> &str {
    let line = error.lines().find_map(|line| line.strip_prefix("error: ")).or(error.lines().next()).unwrap_or_default();
    let line = line.strip_prefix("at ").and_then(|rest| rest.split_once("): ")).map_or(line, |(_, cause)| cause);
    line.trim_start_matches("failed to compile JSON schema: ")
}

fn unusable(error: &str) -> Diagnostic {
    let cause = match explanation(error) {
        cause if cause.starts_with("oneOf") => "the alternatives of a oneOf may overlap; use anyOf".into(),
        cause => cause.replace("Unimplemented keys:", "it has the keywords"),
    };
    Diagnostic::input(format!("cannot be enforced: {cause}")).sanitised()
}
