//! A model's tokens as llguidance needs them, and the characters that they can spell.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use llguidance::ParserFactory;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use relume_diagnostic::{Diagnostic, Result, catch_panic};
use relume_text::{REASONING_TAGS, Tokenizer, ToolFormat, list_characters};

use crate::Generator;

/// llguidance's trie takes no longer token.
const LONGEST_TOKEN: usize = 1024;

/// Where a model keeps its vocabulary for constraints, which is built when the first one is used.
#[derive(Default)]
pub struct LazyVocabulary(OnceLock<Option<Arc<Vocabulary>>>);

pub struct Vocabulary {
    pub factory: ParserFactory,
    /// The model's ids. The next is the one with which llguidance says that the answer may end.
    pub size: u32,
    /// A token that is one space.
    pub space: u32,
    pub end_tokens: Vec<u32>,
    /// In a chat whose turns end with a text, the tokens with which that text can start.
    pub turn_ends: Vec<u32>,
    /// `<think>`, if that is one token.
    pub reasoning_start: Option<u32>,
    pub tool_format: ToolFormat,
    /// The special tokens that tool calls are written with, which count as text here.
    pub tool_tokens: Vec<(u32, String)>,
    pub alphabet: Alphabet,
}

impl LazyVocabulary {
    pub(super) fn get(&self, model: &Generator<'_>) -> Result<&Arc<Vocabulary>> {
        let tokenizer = model.tokenizer.map_err(Diagnostic::clone)?;
        let built = self.0.get_or_init(|| catch_panic(|| Vocabulary::new(model, tokenizer)).flatten().map(Arc::new));
        built.as_ref().ok_or_else(|| Diagnostic::input("the model's vocabulary is too large to be constrained"))
    }
}

impl Vocabulary {
    fn new(model: &Generator<'_>, tokenizer: &Tokenizer) -> Option<Self> {
        let (facts, tool_format) = (model.network.facts(), tokenizer.tool_format());
        let size = facts.vocabulary as u32;
        let mut end_tokens = [&facts.end_tokens, tokenizer.end_tokens()].concat();
        end_tokens.retain(|&id| id < size);

        let ToolFormat { opening, middle, joint, closing } = &tool_format;
        let is_in_calls =
            |name: &str| [opening, middle, closing].into_iter().chain(joint).any(|part| part.contains(name));
        let tool_tokens = tokenizer.special_tokens().filter(|&(id, name)| id < size && is_in_calls(name));
        let tool_tokens = Vec::from_iter(tool_tokens.map(|(id, name)| (id, name.to_owned())));

        // An empty token is never allowed. 0xFF, which is in no text, is llguidance's own mark.
        let is_usable =
            |bytes: &Vec<u8>| bytes.len() < LONGEST_TOKEN && !bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER);
        let mut tokens =
            Vec::from_iter((0..size).map(|id| tokenizer.text_bytes(id).filter(is_usable).unwrap_or_default()));
        tool_tokens.iter().for_each(|(id, name)| tokens[*id as usize] = name.as_bytes().into());
        end_tokens.iter().for_each(|&id| tokens[id as usize].clear());

        let alphabet = Alphabet::new(&tokens);
        let ends_turn =
            |bytes: &[u8]| !bytes.is_empty() && model.chat_stop.is_some_and(|stop| stop.as_bytes().starts_with(bytes));
        let turn_ends = (0..size).filter(|&id| ends_turn(&tokens[id as usize])).collect();
        let reasoning_start = (0..size).find(|&id| tokens[id as usize] == REASONING_TAGS[0].as_bytes());
        tokens.extend([b"\xff<end>".to_vec(), b" ".to_vec()]);

        let trie = TokTrie::from(&TokRxInfo::new(size + 2, size), &tokens);
        let mut factory = ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv)).ok()?;
        factory.quiet().limits_mut().verbose_errors = false;
        Some(Self {
            factory,
            size,
            space: size + 1,
            end_tokens,
            turn_ends,
            reasoning_start,
            tool_format,
            tool_tokens,
            alphabet,
        })
    }

    pub fn bytes(&self, id: u32) -> &[u8] {
        self.factory.tok_env().tok_trie().token(id)
    }
}

/// What can be written with a vocabulary. T5's lacks `{`, `<`, line ends and most scripts.
pub struct Alphabet {
    /// Which bytes are tokens.
    bytes: [bool; 256],
    /// The characters that are whole within some token.
    characters: BTreeSet<char>,
}

impl Alphabet {
    fn new(tokens: &[Vec<u8>]) -> Self {
        let mut alphabet = Self { bytes: [false; 256], characters: BTreeSet::new() };
        tokens.iter().filter(|token| token.len() == 1).for_each(|token| alphabet.bytes[usize::from(token[0])] = true);
        let texts = tokens.iter().filter_map(|token| str::from_utf8(token).ok());
        alphabet.characters = texts.flat_map(str::chars).filter(|&c| !alphabet.spells(c)).collect();
        alphabet
    }

    pub fn spells(&self, c: char) -> bool {
        c.encode_utf8(&mut [0; 4]).bytes().all(|byte| self.bytes[usize::from(byte)]) || self.characters.contains(&c)
    }

    /// Fails unless `text` can be written. The cause continues the name of a setting.
    pub fn require(&self, text: &str) -> Result<()> {
        let lacking = BTreeSet::from_iter(text.chars().filter(|&c| !self.spells(c)));
        if lacking.is_empty() {
            return Ok(());
        }
        let cause = format!("needs {}, which the model's vocabulary cannot spell", list_characters(&lacking));
        Err(Diagnostic::input(cause).remedy("do without, or use another model"))
    }

    /// A regular expression for any text of the characters that are `wanted`. `None` if bytes spell nearly everything.
    pub fn pattern(&self, wanted: impl Fn(char) -> bool) -> Option<String> {
        if (0x20..0x7f).chain(0x80..0xc0).all(|byte: usize| self.bytes[byte]) {
            return None;
        }
        let ascii = ('\0'..='\x7f').filter(|&c| self.bytes[c as usize]);
        let mut ranges = Vec::<[u32; 2]>::new();
        for code in ascii.chain(self.characters.iter().copied()).filter(|&c| wanted(c)).map(u32::from) {
            match ranges.last_mut() {
                Some([_, last]) if *last + 1 == code => *last = code,
                _ => ranges.push([code, code]),
            }
        }
        let class = String::from_iter(ranges.iter().map(|[first, last]| format!("\\x{{{first:x}}}-\\x{{{last:x}}}")));
        Some(format!("[{class}]*"))
    }
}
