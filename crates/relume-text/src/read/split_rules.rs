//! The rules that split a text into words for byte-level BPE, by the names that GGUF has for them.

use relume_diagnostic::Result;
use serde_json::{Value, json};

use crate::model::{Algorithm, Fallback, Merges, Pipeline, Segmenter};

#[derive(Clone, Copy)]
pub(crate) struct SplitRule {
    /// The first is the one that is written.
    pub names: &'static [&'static str],
    /// Each splits the words of the one before, into its matches and what lies between them.
    patterns: &'static [&'static str],
    /// Whether GPT-2's own pattern follows them.
    then_gpt2: bool,
    composes: bool,
    prefix_space: bool,
    /// Whether a word that is a piece is taken whole, whatever the merges would make of it.
    pub whole_words: bool,
    /// Whether a prompt has the start token, where the header does not say.
    pub adds_start: bool,
}

/// GPT-4's pattern, with one way to group digits.
macro_rules! cl100k {
    ($number:literal) => {
        cl100k!($number, r"\p{L}+", r"[^\s\p{L}\p{N}]+[\r\n]*")
    };
    ($number:literal, $word:literal, $signs:literal) => {
        concat!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?",
            $word,
            "|",
            $number,
            "| ?",
            $signs,
            r"|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
    };
}

/// GPT-4o's pattern, in which a capital starts a word.
macro_rules! o200k {
    ($suffix:literal, $number:literal) => {
        concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
            $suffix,
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
            $suffix,
            "|",
            $number,
            r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
    };
}

const DIGIT: &str = r"\p{N}";
const GPT4O: &str = o200k!(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}");
const GPT2_WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const BLOOM: &str = r" ?[^(\s|.,!?…。，、।۔،)]+";
/// DeepSeek's range for Chinese and Korean, which also spans every script from U+0800.
const DEEPSEEK_CJK: &str = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+";
/// The letters that have case, without some rare scripts and the mathematical alphabets.
const DEEPSEEK_LETTERS: &str = concat!(
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}\x{2d00}-\x{2d2d}\x{a790}-\x{a7fa}",
    r"\x{ab30}-\x{ab68}\x{10570}-\x{105bc}\x{16e40}-\x{16e7f}\x{1d400}-\x{1df2a}]]+"
);

impl SplitRule {
    pub const GPT2: Self = Self {
        then_gpt2: true,
        ..Self::of(
            &[
                "gpt-2",
                "phi-2",
                "mpt",
                "olmo",
                "jais",
                "trillion",
                "gigachat",
                "mellum",
                "a.x-4.0",
                "exaone4",
                "granite-docling",
            ],
            &[],
        )
    };
    pub const QWEN2: Self = Self { composes: true, ..Self::of(&["qwen2", "deepseek-r1-qwen"], &[cl100k!(r"\p{N}")]) };
    pub const LLAMA3: Self = Self {
        whole_words: true,
        adds_start: true,
        ..Self::of(
            &["llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2"],
            &[cl100k!(r"\p{N}{1,3}")],
        )
    };

    pub const ALL: &[Self] = &[
        Self::GPT2,
        Self::QWEN2,
        Self::LLAMA3,
        Self {
            then_gpt2: true,
            ..Self::of(
                &["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b", "mellum2"],
                &[DIGIT],
            )
        },
        Self::of(&["stablelm2", "megrez", "kormo", "f2llmv2", "hunyuan", "solar-open", "grok-2"], &[cl100k!(r"\p{N}")]),
        Self::of(&["dbrx", "smaug-bpe", "chatglm-bpe"], &[cl100k!(r"\p{N}{1,3}")]),
        Self { whole_words: true, ..Self::of(&["glm4"], &[cl100k!(r"\p{N}{1,3}")]) },
        Self { whole_words: true, ..Self::of(&["minicpm5"], &[r"\p{N}{1,3}", cl100k!(r"\p{N}+")]) },
        Self::of(&["qwen35"], &[cl100k!(r"\p{N}", r"[\p{L}\p{M}]+", r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*")]),
        Self::of(&["seed-coder"], &[cl100k!(r"\p{N}", r"\p{L}+", r"[^\s\p{L}\p{N}]+")]),
        Self { whole_words: true, adds_start: true, ..Self::of(&["tekken"], &[o200k!("", r"\p{N}")]) },
        Self::of(&["gpt-4o", "llama4", "kanana2", "talkie", "minimax-m2"], &[GPT4O]),
        Self::of(&["deepseek-coder"], &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, DIGIT]),
        Self::of(
            &["deepseek-llm"],
            &[r"[\r\n]", DEEPSEEK_LETTERS, r"\s?[!-/:-~！-／：-～‘-‟\x{3000}-。]+", r"\s+$", DEEPSEEK_CJK, r"\p{N}+"],
        ),
        Self::of(
            &["deepseek-v3", "hunyuan-dense", "joyai-llm"],
            &[
                r"\p{N}{1,3}",
                r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
                r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
            ],
        ),
        Self::of(&["falcon"], &[r"[\p{P}$+<=>^~|`]+", GPT2_WORDS, "[0-9]{3}"]),
        Self::of(&["bloom", "poro-chat", "gpt3-finnish"], &[BLOOM]),
        Self::of(&["viking"], &[BLOOM, DIGIT]),
    ];

    const fn of(names: &'static [&'static str], patterns: &'static [&'static str]) -> Self {
        Self {
            names,
            patterns,
            then_gpt2: false,
            composes: false,
            prefix_space: false,
            whole_words: false,
            adds_start: false,
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|rule| rule.names.contains(&name))
    }

    pub fn with_prefix_space(self, prefix_space: bool) -> Self {
        Self { prefix_space, ..self }
    }

    pub fn normalizer(self) -> Value {
        if self.composes { json!({"type": "NFC"}) } else { Value::Null }
    }

    pub fn pre_tokenizer(self) -> Value {
        let split = |pattern: &&str| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let bytes = json!({
            "type": "ByteLevel", "add_prefix_space": self.prefix_space, "trim_offsets": false, "use_regex": self.then_gpt2,
        });
        json!({"type": "Sequence", "pretokenizers": Vec::from_iter(self.patterns.iter().map(split).chain([bytes]))})
    }

    pub fn pipeline(self, merges: Merges) -> Result<Pipeline> {
        let segmenter = Segmenter {
            algorithm: Algorithm::Merges(merges),
            fallback: Fallback { skip: true, ..Fallback::default() },
        };
        Pipeline::new(&self.normalizer(), &self.pre_tokenizer(), segmenter)
    }
}
