//! Requests, with redirects and retries. Redirects are followed here so that the token stays with the hub.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use relume_diagnostic::Diagnostic;
use ureq::http::{HeaderMap, HeaderValue, Method, Request, Uri, header};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use crate::error::{Failure, Outcome};
use crate::fetch::Notes;
use crate::settings::Settings;

pub(crate) type Response = ureq::http::Response<Body>;

pub(crate) const ATTEMPTS: u32 = 5;
const MAX_REDIRECTS: usize = 10;
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// The longest wait that the hub may ask for. Its rate limits start afresh every five minutes.
const MAX_WAIT: Duration = Duration::from_secs(600);
/// Timeouts are set to decades to mean "never", which clocks and sockets do not all take.
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const MAX_CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub(crate) enum Call {
    /// A small document.
    Document,
    /// A file's headers. The hub gives them with its redirect to storage, which then need not be followed.
    Headers,
    /// A file's bytes from an offset, to another or to its end.
    Content { from: u64, to: Option<u64> },
}

pub(crate) struct Client {
    settings: Settings,
    notes: Notes,
    agent: Agent,
    endpoint: Uri,
    authorization: Option<HeaderValue>,
}

impl Client {
    pub(crate) fn new(settings: &Settings, notes: Notes) -> Outcome<Self> {
        let endpoint = web_address(&settings.endpoint)
            .ok_or_else(|| Failure::other("HF_ENDPOINT is not an address; write it as https://host"))?;
        let bearer = |token| {
            let mut value = HeaderValue::try_from(format!("Bearer {token}"))
                .map_err(|_| Failure::other("the hub token has characters that no token has; set HF_TOKEN again"))?;
            value.set_sensitive(true);
            Ok(value)
        };
        #[allow(deprecated, reason = "the alternative, aws-lc, is a long C build")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let connect_timeout = Some(settings.metadata_timeout.min(MAX_CONNECT_TIMEOUT));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(Proxy::try_from_env().filter(|_| settings.use_proxy))
            .user_agent(concat!("relume/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(connect_timeout)
            .timeout_connect(connect_timeout);
        let authorization = settings.token.as_ref().map(bearer).transpose()?;
        Ok(Self { settings: settings.clone(), notes, agent: config.build().into(), endpoint, authorization })
    }

    /// Asks for `path` under the endpoint. Any answer but a passing failure is the caller's to judge.
    pub(crate) fn call(&self, path: &str, call: Call) -> Outcome<Response> {
        let address = format!("{}/{path}", self.settings.endpoint.trim_end_matches('/'));
        self.call_at(web_address(&address).ok_or_else(|| Failure::bad_response("a name is too long"))?, call)
    }

    /// Asks for a whole address. The one that answered, after any redirects, is among the response's extensions.
    pub(crate) fn call_at(&self, mut address: Uri, call: Call) -> Outcome<Response> {
        let mut linked = HeaderMap::new();
        for _ in 0..MAX_REDIRECTS {
            let mut response = self.send_with_retries(&address, call)?;
            response.headers_mut().extend(linked);
            let names = ["x-repo-commit", "x-linked-etag", "x-linked-size"].map(header::HeaderName::from_static);
            linked = names
                .into_iter()
                .filter_map(|name| Some((name.clone(), response.headers().get(name)?.clone())))
                .collect();
            if !response.status().is_redirection() || (matches!(call, Call::Headers) && linked.len() == 3) {
                response.extensions_mut().insert(address);
                return Ok(response);
            }
            address = header_text(&response, "location")
                .and_then(|location| follow(&address, location))
                .ok_or_else(|| Failure::bad_response("it redirects to no address, or to an insecure one"))?;
        }
        Err(Failure::bad_response("it redirects without end"))
    }

    /// Waits after `attempt`, counted from 1, has failed.
    pub(crate) fn pause(&self, attempt: u32, asked: Option<Duration>) {
        let doubling = self.settings.retry_pause.saturating_mul(1 << attempt.saturating_sub(1));
        std::thread::sleep(asked.unwrap_or_default().max(doubling.min(MAX_PAUSE)));
    }

    fn send_with_retries(&self, address: &Uri, call: Call) -> Outcome<Response> {
        let mut attempt = 0;
        loop {
            attempt += 1;
            let (failure, asked) = match self.send(address, call) {
                Ok(response) if matches!(response.status().as_u16(), 408 | 429 | 500 | 502..=599) => {
                    (Failure::Busy(response.status().as_u16()), asked_wait(&response))
                }
                Ok(response) => return Ok(response),
                Err(cause) => {
                    let failure = Failure::Unreachable(format!("{}: {cause}", address.host().unwrap_or_default()));
                    // Without a network, the user should hear at once.
                    if !was_cut(&cause) {
                        return Err(failure);
                    }
                    (failure, None)
                }
            };
            if attempt == ATTEMPTS || asked > Some(MAX_WAIT) {
                return Err(failure);
            }
            if let Some(seconds @ 1..) = asked.map(|asked| asked.as_secs()) {
                (self.notes)(&Diagnostic::note(format!("the hub limits requests, and asks to wait for {seconds} s")));
            }
            self.pause(attempt, asked);
        }
    }

    fn send(&self, address: &Uri, call: Call) -> Result<Response, ureq::Error> {
        let method = if matches!(call, Call::Headers) { Method::HEAD } else { Method::GET };
        let mut request = Request::builder().method(method).uri(address).header(header::ACCEPT_ENCODING, "identity");
        if let Some(token) = self.authorization.as_ref().filter(|_| same_origin(address, &self.endpoint)) {
            request = request.header(header::AUTHORIZATION, token);
        }
        if let Call::Content { from, to } = call
            && (from > 0 || to.is_some())
        {
            let last = to.map(|to| (to - 1).to_string()).unwrap_or_default();
            request = request.header(header::RANGE, format!("bytes={from}-{last}"));
        }
        let config = self.agent.configure_request(request.body(())?);
        let config = match call {
            Call::Content { .. } => {
                let stall = Some(self.settings.download_timeout.min(MAX_TIMEOUT));
                config.timeout_per_read(stall).timeout_per_write(stall)
            }
            Call::Document | Call::Headers => {
                config.timeout_global(Some(self.settings.metadata_timeout.min(MAX_TIMEOUT)))
            }
        };
        self.agent.run(config.build())
    }
}

pub(crate) fn header_text<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The hub says `RateLimit: "api";r=0;t=55`, with the requests that remain and the seconds until there are more.
fn asked_wait(response: &Response) -> Option<Duration> {
    let limits = response.headers().get_all("ratelimit").into_iter().filter(|_| response.status() == 429);
    let until_reset = limits.flat_map(|limits| limits.to_str().unwrap_or_default().split(',')).filter_map(|limit| {
        let number = |key: &str| limit.split(';').find_map(|part| part.trim().strip_prefix(key)?.parse::<u64>().ok());
        // A limit that is spent outranks one that is not. Its seconds are rounded down.
        Some((number("r=").unwrap_or(0) == 0, number("t=")?.saturating_add(1)))
    });
    let retry_after = header_text(response, "retry-after").and_then(|seconds| seconds.parse().ok());
    until_reset.max().map(|(_, seconds)| seconds).max(retry_after).map(Duration::from_secs)
}

fn was_cut(error: &ureq::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    let ureq::Error::Io(error) = error else { return false };
    matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
}

fn web_address(text: &str) -> Option<Uri> {
    text.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")) && uri.host().is_some())
}

fn same_origin(one: &Uri, other: &Uri) -> bool {
    one.scheme() == other.scheme() && one.authority() == other.authority()
}

/// Where a redirect leads, unless that is from HTTPS to plain HTTP.
fn follow(from: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (from.scheme_str()?, from.authority()?);
    let to = match location {
        _ if location.starts_with("//") => web_address(&format!("{scheme}:{location}")),
        _ if location.starts_with('/') => web_address(&format!("{scheme}://{authority}{location}")),
        _ if location.split(['/', '?']).next()?.contains(':') => web_address(location),
        _ => web_address(&format!("{scheme}://{authority}{}/{location}", from.path().rsplit_once('/')?.0)),
    };
    to.filter(|to| scheme == "http" || to.scheme_str() == Some("https"))
}
