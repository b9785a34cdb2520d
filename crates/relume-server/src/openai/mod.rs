//! OpenAI's routes, for a language model.

mod chat;
mod delta;
mod embed;
mod engine;
mod logprobs;
mod reply;
pub mod request;
mod schema;
mod scope;

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::Uri;
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use axum::routing::{get, post};
use axum::{Extension, Router};
use futures_util::{StreamExt, stream};
use relume::Model;
use serde_json::{Value, json};

use self::engine::{ChoiceDeltas, Engine};
use self::reply::Reply;
use self::request::{Generation, Prompt};
pub use self::scope::ConnectionScope;
use self::scope::Scope;
use crate::failure::{Failure, Result, quoted};
use crate::listen::Connection;
use crate::log::Entry;
use crate::page;
use crate::routes::{json_reply, not_found};
use crate::shared::{Shared, blocking};

/// Prompt tokens are counted over all choices of a request, as each choice may echo its prompt.
const MOST_PROMPT_TOKENS: usize = 1 << 20;
/// Over all choices of a request. A logprob takes some 250 bytes while the reply is made.
const MOST_LOGPROBS: usize = 1 << 19;

struct Language {
    shared: Arc<Shared>,
    model: Model,
    /// An error if the model cannot generate.
    engine: Result<Engine>,
}

/// Also returns what `/v1/models` says of the model.
pub fn routes(shared: Arc<Shared>, model: Model) -> io::Result<(Router, Value)> {
    let engine = match model.scheduler(&shared.options.scheduling) {
        Ok(_) => Ok(Engine::start(model.clone(), shared.clone())?),
        Err(_) => Err(Failure::invalid("the model has no decoder, so it can only embed: use /v1/embeddings")),
    };
    let abilities =
        json!({ "context": model.context(), "generates": engine.is_ok(), "chat_template": model.has_chat_template() });
    let known = "a language model has /v1/completions, /v1/chat/completions, /v1/embeddings and /v1/models";
    let router = Router::new()
        .route("/", get(async || page::page()))
        .route("/v1/completions", post(|state, from, request| generate(state, from, request, Generation::completion)))
        .route("/v1/chat/completions", post(|state, from, request| generate(state, from, request, Generation::chat)))
        .route("/v1/embeddings", post(embed::embed))
        .fallback(async move |uri: Uri| not_found(&uri, known));
    Ok((router.with_state(Arc::new(Language { shared, model, engine })), abilities))
}

/// `field`, if some of its prompts are token ids.
fn field_of_ids(prompts: &[Prompt], field: &'static str) -> Option<&'static str> {
    prompts.iter().any(|prompt| matches!(prompt, Prompt::Tokens(_))).then_some(field)
}

/// A client that names another model made its ids with that one's tokenizer, and here they would spell another text.
/// An owner or a folder before either name does not make it another.
fn check_vocabulary(served: &str, named: &str, field_of_ids: Option<&str>) -> Result<()> {
    let [own, other] = [served, named].map(|name| format!("/{}", name.trim_matches('/').to_lowercase()));
    let Some(field) = field_of_ids.filter(|_| !named.is_empty() && !own.ends_with(&other) && !other.ends_with(&own))
    else {
        return Ok(());
    };
    let rest = format!(
        "has token ids for the model {}, and this server has {served}; set model to that if the ids are its own, or \
         else send text (in LangChain, check_embedding_ctx_length=False)",
        quoted(named)
    );
    Err(Failure::about(field, rest))
}

fn encode_all(
    model: &Model,
    prompts: &[Prompt],
    encode_text: impl Fn(&str) -> relume::Result<Vec<u32>>,
) -> Result<Vec<Vec<u32>>> {
    let encode = |prompt: &Prompt| match prompt {
        Prompt::Tokens(ids) => Ok(model.without_padding(ids).to_vec()),
        Prompt::Text(text) => encode_text(text),
        Prompt::Messages(conversation) => model.encode_conversation(conversation),
    };
    let one = |(index, prompt)| encode(prompt).map_err(|error| Failure::from(error).of_entry(index, prompts.len()));
    prompts.iter().enumerate().map(one).collect()
}

/// Bounds the memory of a reply.
fn check_size(model: &Model, asked: &Generation, prompts: &[Vec<u32>]) -> Result<()> {
    let tokens = asked.n * prompts.iter().map(Vec::len).sum::<usize>();
    if tokens > MOST_PROMPT_TOKENS {
        let message = format!("the choices' prompts have {tokens} tokens in all, and may have {MOST_PROMPT_TOKENS}");
        return Err(Failure::invalid(message));
    }
    let answers = (asked.n * prompts.len()).saturating_mul(asked.options.max_tokens.min(model.context()));
    let scored = answers.saturating_add(if asked.echo { tokens } else { 0 });
    let logprobs = asked.options.logprobs.map_or(0, |top| scored.saturating_mul(1 + top));
    if logprobs > MOST_LOGPROBS {
        let rest = format!("could come to {logprobs} numbers, and may have {MOST_LOGPROBS}; lower it, n or max_tokens");
        return Err(Failure::about("logprobs", rest));
    }
    Ok(())
}

async fn generate(
    State(language): State<Arc<Language>>,
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    parse: fn(&[u8]) -> Result<Generation>,
) -> Result<Response> {
    let engine = language.engine.as_ref().map_err(Failure::clone)?;
    let (headers, model, shared) = (request.headers().clone(), language.model.clone(), language.shared.clone());
    let entry = request.extensions().get::<Arc<Entry>>().cloned().ok_or_else(Failure::internal)?;
    let (permit, body) = shared.receive(request).await?;
    // The permit goes with the work, which cannot be dropped when its client leaves.
    let (permit, asked, prompts) = blocking(move || {
        let asked = parse(&body)?;
        let biases = (!asked.options.logit_bias.is_empty()).then_some("logit_bias");
        check_vocabulary(&shared.options.name, &asked.model, field_of_ids(&asked.prompts, "prompt").or(biases))?;
        let prompts = encode_all(&model, &asked.prompts, |text| model.encode(text))?;
        check_size(&model, &asked, &prompts)?;
        // Here, so that the answers under way do not wait for a grammar to compile.
        model.check_options(&asked.options)?;
        for (index, prompt) in prompts.iter().enumerate() {
            model.check_prompt(prompt).map_err(|error| Failure::from(error).of_entry(index, prompts.len()))?;
        }
        Ok((Arc::new(permit), asked, prompts))
    })
    .await?;
    let scope = Scope::of(&language.shared.options, &connection, &headers, &asked);
    let mut deltas = engine.submit(permit.clone(), scope, prompts.clone(), &asked).await?;
    let is_streamed = asked.stream;
    let mut reply = Reply::new(&language.model, &language.shared.options.name, asked, prompts, entry);
    if is_streamed {
        return Ok(events(reply, deltas));
    }
    let mut choices = Vec::new();
    while !reply.is_whole() {
        choices.push(deltas.next().await.inspect_err(|failure| reply.fail(failure))?);
        reply.count(choices.last().expect("it was just pushed"));
    }
    choices.sort_by_key(|delta| delta.index);
    blocking(move || {
        let _permit = permit;
        Ok(json_reply(&reply.whole(&choices)))
    })
    .await
}

/// The status has been sent, so a failure is the last event.
fn events(reply: Reply, deltas: ChoiceDeltas) -> Response {
    let batches = stream::unfold(Some((reply, deltas)), async |open| {
        let (mut reply, mut deltas) = open?;
        let delta = match deltas.next().await {
            Ok(delta) => delta,
            Err(failure) => {
                reply.fail(&failure);
                return Some((vec![failure.for_openai().to_string()], None));
            }
        };
        reply.count(&delta);
        let mut lines: Vec<_> = reply.chunks(&delta).iter().map(Value::to_string).collect();
        lines.extend(reply.is_whole().then(|| "[DONE]".to_owned()));
        Some((lines, (!reply.is_whole()).then_some((reply, deltas))))
    });
    let events = batches.flat_map(stream::iter).map(|line| Ok::<_, Infallible>(Event::default().data(line)));
    Sse::new(events).keep_alive(KeepAlive::default()).into_response()
}
