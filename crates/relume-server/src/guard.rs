//! Who may ask: the name that a request was sent to, the site that sent it, and its key.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::header::{self, AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use relume::{message, setting};
use subtle::ConstantTimeEq;

use crate::ServerOptions;
use crate::failure::{Failure, Result, quoted};
use crate::shared::Shared;

/// Paths that need no key: they tell nothing of the model, and a browser or a probe has none to send.
const OPEN_PATHS: [&str; 5] = ["/", "/page.css", "/page.js", "/health", "/healthz"];

/// What proxies add to a request.
const PROXY_HEADERS: [&str; 6] =
    ["forwarded", "via", "x-forwarded-", "x-real-ip", "cf-connecting-ip", "true-client-ip"];

fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name).map(|value| str::from_utf8(value.as_bytes()).unwrap_or("?"))
}

fn lists(allowed: &[String], name: &str) -> bool {
    allowed.iter().any(|entry| entry == "*" || entry.trim_end_matches('/').eq_ignore_ascii_case(name))
}

/// Refuses another site's page. Returns the origin of one that is allowed.
pub fn check_site(shared: &Shared, headers: &HeaderMap) -> Result<Option<HeaderValue>> {
    let host = text(headers, HOST).unwrap_or("localhost");
    let name = without_port(host);
    if !is_unforgeable(&name, shared.is_loopback) && !lists(&shared.options.hosts, &name) {
        let name = quoted(&name);
        let message =
            message!("the server does not answer to the name {name}; {} lets it", setting("allow_host").to(&name));
        return Err(Failure::new(StatusCode::FORBIDDEN, message));
    }
    match text(headers, ORIGIN) {
        None => Ok(None),
        Some(origin) if origin.split_once("://").is_some_and(|(_, site)| site.eq_ignore_ascii_case(host)) => Ok(None),
        Some(origin) if lists(&shared.options.origins, origin) => Ok(headers.get(ORIGIN).cloned()),
        Some(origin) => {
            let origin = quoted(origin);
            let message = message!(
                "pages of {origin} may not call the server; {} lets them",
                setting("allow_origin").to(&origin)
            );
            Err(Failure::new(StatusCode::FORBIDDEN, message))
        }
    }
}

fn without_port(host: &str) -> String {
    host.parse::<Authority>().map_or(host.into(), |host| host.host().to_ascii_lowercase())
}

/// Whether a request shows signs of a proxy, whose one connection carries the requests of many clients.
pub fn is_proxied(options: &ServerOptions, headers: &HeaderMap) -> bool {
    let is_proxys_name = |name: String| lists(&options.hosts, &name) && !is_unforgeable(&name, true);
    headers.keys().any(|name| PROXY_HEADERS.iter().any(|start| name.as_str().starts_with(start)))
        || text(headers, HOST).map(without_port).is_some_and(is_proxys_name)
}

/// Whether no stranger can point this name at the server, to make it their page's own site. The local network's names
/// count where that network can reach the server anyway.
fn is_unforgeable(name: &str, is_loopback: bool) -> bool {
    let is_local = !name.contains('.') || name.ends_with(".local") || name.ends_with(".internal");
    name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || name == "localhost"
        || name.ends_with(".localhost")
        || (is_local && !is_loopback)
}

pub fn check_key(shared: &Shared, request: &Request) -> Result<()> {
    let is_open = OPEN_PATHS.contains(&request.uri().path()) && !request.headers().contains_key(header::UPGRADE);
    let Some(key) = shared.options.api_key.as_ref().filter(|_| !is_open) else { return Ok(()) };
    let is_known = |scheme: &str| ["Bearer", "Api-Key"].iter().any(|known| known.eq_ignore_ascii_case(scheme));
    let message = match text(request.headers(), AUTHORIZATION).and_then(|value| value.split_once(' ')) {
        Some((scheme, given)) if is_known(scheme) && given.as_bytes().ct_eq(key.as_bytes()).into() => return Ok(()),
        Some((scheme, _)) if is_known(scheme) => "the API key is wrong",
        _ => "the server needs its API key; send the header `Authorization: Bearer KEY`",
    };
    Err(Failure::new(StatusCode::UNAUTHORIZED, message).coded("invalid_api_key"))
}

/// The answer to a browser that asks what an allowed page may send.
pub fn preflight(request: &Request) -> Option<Response> {
    if request.method() != Method::OPTIONS {
        return None;
    }
    let allowed = [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"), (header::ACCESS_CONTROL_MAX_AGE, "600")];
    let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS);
    let headers = asked.map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone())]);
    Some((StatusCode::NO_CONTENT, allowed, headers, ()).into_response())
}
