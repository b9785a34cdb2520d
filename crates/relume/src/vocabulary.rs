//! Finds a checkpoint's tokenizer. It is never guessed: two vocabularies of one size give different ids.

use std::path::{Component, Path, PathBuf};

use relume_formats::{Format, gin};
use relume_models::{FAMILIES, Vocabulary};
use relume_text::{ChatFormat, Style, Tokenizer, TokenizerOptions};

use crate::locate;
use crate::{Checkpoint, Error, Result, message, setting};

/// Where a tokenizer is.
pub enum Source {
    File(PathBuf),
    /// In the checkpoint's own header.
    Embedded,
    /// It is ByT5's, which the model's config only names.
    Bytes,
}

impl Checkpoint {
    /// With `may_download`, also the one of the hub model that the checkpoint says it was made from.
    pub(crate) fn find_tokenizer(&self, may_download: bool) -> Result<Source> {
        if let Some(name) = &self.options.tokenizer {
            let path = locate::tokenizer(Path::new(name), &self.options)?;
            // A link that the user names is theirs, and no model's.
            let resolved = relume_formats::check_side_file(&path).is_err().then(|| path.canonicalize().ok());
            return Ok(Source::File(resolved.flatten().unwrap_or(path)));
        }
        let header = self.stored.settings.header.as_ref();
        if header.is_some_and(|header| header.contains_key("tokenizer.ggml.tokens")) {
            return Ok(Source::Embedded);
        }
        if let Some(feature) = self.unimplemented_in_gin() {
            let cause = format!("config.gin has {feature}, which relume does not implement");
            let remedy = message!("if one file is the whole vocabulary, pass it with {}", setting("tokenizer"));
            return Err(self.about(cause).remedy(remedy));
        }
        let folders = || self.stored.folders.iter();
        let beside = || folders().find_map(|folder| Some((folder, Tokenizer::find(folder, self.style())?)));
        let by_gin = || {
            let named = Path::new(self.gin_vocabulary()?);
            // Any other path could lead anywhere on this machine.
            let below = named.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
            let places =
                [Path::new(named.file_name()?), Path::new("spiece.model")].into_iter().chain(below.then_some(named));
            let mut paths = places.flat_map(|place| folders().map(move |folder| (folder, folder.join(place))));
            paths.find(|(_, path)| path.is_file())
        };
        if self.names_bytes() {
            // That file adds sentinels.
            let own = beside().filter(|(_, path)| path.ends_with("tokenizer_config.json"));
            return Ok(own.map_or(Source::Bytes, |(_, path)| Source::File(path)));
        }
        if let Some((folder, path)) = by_gin().or_else(beside) {
            relume_formats::check_within(folder, &path)?;
            return Ok(Source::File(path));
        }
        // Only on the hub: as a path, the name is another machine's, and could lead anywhere on this one.
        let original = self.original_model().filter(|_| may_download);
        match original.as_deref().and_then(|name| Some((name, locate::hub_tokenizer(name, &self.options)?))) {
            Some((name, fetched)) => {
                let path =
                    fetched.map_err(|error| Error::file(message!("{} ({})", self.missing_tokenizer(), error)))?;
                self.options.note(format!("using the tokenizer of {name}, which config.json names"));
                Ok(Source::File(path))
            }
            None => Err(self.missing_tokenizer()),
        }
    }

    pub(crate) fn read_tokenizer(&self, source: &Source) -> Result<Tokenizer> {
        let extra_ids = self.recognised.as_ref().and_then(|model| model.config.get("extra_ids")?.as_u64());
        let extra_ids = extra_ids.map(|count| count as usize);
        let tokenizer = match source {
            Source::Bytes => Tokenizer::of_bytes(&self.stored.path)?,
            Source::File(path) => {
                let reverse = self.gin_binding("SentencePieceVocabulary.reverse_extra_ids");
                let options = TokenizerOptions {
                    style: self.style(),
                    extra_ids,
                    sentinels_ascend: matches!(reverse, Some(gin::Value::Bool(false) | gin::Value::Int(0))),
                };
                Tokenizer::open(path, &options).map_err(Error::file)?
            }
            Source::Embedded => {
                let header = self.stored.settings.header.as_ref().expect("it was found there");
                let found =
                    Tokenizer::from_gguf_with_sentinels(header, &self.stored.path, extra_ids).map_err(Error::file)?;
                found.ok_or_else(|| self.missing_tokenizer())?
            }
        };
        let Vocabulary { chat_template, chat_stop: stop, start_token, usual_file, .. } = self.vocabulary();
        if let Some((id, name)) = start_token.filter(|&(id, name)| tokenizer.bytes(id) != name.as_bytes()) {
            let cause = format!("it is another model's tokenizer, as its id {id} is not {name}");
            let remedy = message!("pass {usual_file} with {}", setting("tokenizer"));
            return Err(Error::at(tokenizer.source(), cause).remedy(remedy));
        }
        Ok(chat_template
            .map(|template| ChatFormat { template, stop })
            .into_iter()
            .fold(tokenizer, Tokenizer::or_chat_format))
    }

    /// An interpreted language model is taken to be kin to the families that are written as graphs.
    fn vocabulary(&self) -> Vocabulary {
        let kin = || {
            FAMILIES.iter().copied().find(|info| self.stored.graph.is_some() && info.formats.contains(&Format::Ncnn))
        };
        self.recognised.as_ref().map(|model| model.info).or_else(kin).map_or(Vocabulary::PLAIN, |info| info.vocabulary)
    }

    fn style(&self) -> Style {
        if self.vocabulary().has_sentinels { Style::T5 } else { Style::Causal }
    }

    fn names_bytes(&self) -> bool {
        let in_gin = self.gin_binding("EncoderDecoderModel.input_vocabulary").or(self.gin_binding("VOCABULARY"));
        let class = self.stored.settings.config.as_ref().and_then(|config| config.get("tokenizer_class")?.as_str());
        self.style() == Style::T5
            && (class == Some("ByT5Tokenizer") || in_gin.is_some_and(|it| it.to_string().ends_with("ByteVocabulary()")))
    }

    fn gin_vocabulary(&self) -> Option<&str> {
        let gin = self.stored.settings.gin.as_ref()?;
        let is_default = gin.bindings().any(|(_, value)| value.to_string().contains("get_default_vocabulary"));
        match gin.get("SentencePieceVocabulary.sentencepiece_model_file") {
            Some(gin::Value::Text(path)) => Some(path),
            _ => is_default.then_some("gs://t5-data/vocabs/cc_all.32000/sentencepiece.model"),
        }
    }

    fn gin_binding(&self, name: &str) -> Option<&gin::Value> {
        self.stored.settings.gin.as_ref()?.get(name).filter(|value| **value != gin::Value::None)
    }

    fn unimplemented_in_gin(&self) -> Option<&'static str> {
        let side = |side: &str| self.gin_binding(&format!("EncoderDecoderModel.{side}_vocabulary"));
        if side("input").zip(side("output")).is_some_and(|(input, output)| input != output) {
            return Some("one vocabulary for inputs and another for outputs");
        }
        let overrides = "SentencePieceVocabulary.normalizer_spec_overrides";
        self.gin_binding(overrides).map(|_| overrides)
    }

    /// A policy may name its tokenizer. IPEX-LLM saves none, but only quantises, so that of the model it loaded is still right.
    fn original_model(&self) -> Option<String> {
        if let Some(policy) = self.policy_facts() {
            return policy.tokenizer;
        }
        let config = self.stored.settings.config.as_ref().filter(|_| self.stored.format == Format::IpexLowBit)?;
        config.get("_name_or_path")?.as_str().filter(|name| !name.is_empty()).map(String::from)
    }

    fn missing_tokenizer(&self) -> Error {
        let flag = || setting("tokenizer");
        let remedy = match (self.gin_vocabulary(), self.original_model()) {
            (Some(address), _) if address.starts_with("gs://") => {
                let (file, address) = (shell_word(address.rsplit('/').next().unwrap_or_default()), shell_word(address));
                let fetch = format!("gcloud storage cp {address} .");
                message!("config.gin wants {address}, so fetch it with `{fetch}` and pass {}", flag().to(file))
            }
            (Some(path), _) => message!(
                "config.gin wants {}, so pass that file with {}, or copy it from where the model was trained",
                Path::new(path),
                flag()
            ),
            (_, Some(name)) if self.policy_facts().is_some() => {
                let cause = format!("an instruction needs the tokenizer of {name}, which is fetched on first use");
                let remedy =
                    message!("with no network, put its spiece.model beside config.json or pass it with {}", flag());
                return self.about(cause).remedy(remedy);
            }
            (_, Some(name)) => {
                message!("config.json names {name}, so pass that model's tokenizer.json with {}", flag())
            }
            _ => message!("pass {} with {}", self.vocabulary().usual_file, flag()),
        };
        self.about("text needs a vocabulary, and there is none here").remedy(remedy)
    }
}

/// Embeddings are padded, but never by a tenth of a real vocabulary.
pub fn size_warning(tokenizer: &Tokenizer, rows: usize) -> Option<Error> {
    let pieces = tokenizer.len();
    (tokenizer.text_len() > rows || pieces + rows / 10 + 128 < rows)
        .then(|| Error::warning(format!("the tokenizer has {pieces} ids and the model {rows}; is it this model's?")))
}

/// A word from a checkpoint, made safe in a command that the user will paste.
fn shell_word(word: &str) -> String {
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "/:._-".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
