//! The routes that every server has, and the layer that each request passes.

use std::io;
use std::sync::Arc;

use axum::Router;
use axum::extract::{MatchedPath, Path, Request, State};
use axum::http::{HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use serde_json::{Value, json};

use crate::failure::{Failure, quoted};
use crate::listen::Connection;
use crate::shared::Shared;
use crate::{Served, guard, openai, page, policy};

pub fn json_reply(body: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

pub fn router(shared: &Arc<Shared>, served: Served) -> io::Result<Router> {
    let health = check_health(&served);
    let healthz = health.clone();
    let (own, abilities) = match served {
        Served::Language(model) => openai::routes(shared.clone(), model)?,
        Served::Policy(policy, options) => policy::routes(shared.clone(), policy, options)?,
    };
    let name = shared.options.name.clone();
    let model =
        json!({ "id": name, "object": "model", "created": shared.started, "owned_by": "relume", "relume": abilities });
    let list = json!({ "object": "list", "data": [model] });
    let describe = async move |Path(id): Path<String>| {
        let message = format!("there is no model {}; this server has {name}", quoted(&id));
        (id == name)
            .then(|| json_reply(&model))
            .ok_or(Failure::new(StatusCode::NOT_FOUND, message).coded("model_not_found"))
    };
    let wrong_method = async |method: Method, uri: Uri| {
        Failure::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", quoted(uri.path())))
    };
    let metrics = async |State(shared): State<Arc<Shared>>| {
        ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], shared.metrics.text())
    };
    Ok(Router::new()
        .route("/health", get(async move || health().map(|()| json_reply(&json!({ "status": "healthy" })))))
        .route("/healthz", get(async move || healthz().map(|()| "OK\n")))
        .route("/metrics", get(metrics))
        .route("/v1/models", get(async move || json_reply(&list)))
        .route("/v1/models/{*id}", get(describe))
        .with_state(shared.clone())
        .merge(page::assets())
        .merge(own)
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(shared.clone(), middleware)))
}

/// A server whose GPU was lost can only be restarted, and tells whoever watches it.
fn check_health(served: &Served) -> Arc<dyn Fn() -> Result<(), Failure> + Send + Sync> {
    let unavailable = |error: relume::Error| Failure::new(StatusCode::SERVICE_UNAVAILABLE, error);
    match served {
        Served::Language(model) => {
            let model = model.clone();
            Arc::new(move || model.check_device().map_err(unavailable))
        }
        Served::Policy(policy, _) => {
            let policy = policy.clone();
            Arc::new(move || policy.check_device().map_err(unavailable))
        }
    }
}

/// `known` says what a client can do instead.
pub fn not_found(uri: &Uri, known: &str) -> Failure {
    Failure::new(StatusCode::NOT_FOUND, format!("there is no route {}; {known}", quoted(uri.path())))
}

/// Turns away who may not ask, words a failure, and counts and logs the request.
async fn middleware(State(shared): State<Arc<Shared>>, mut request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().cloned();
    let route = route.as_ref().map_or("other", MatchedPath::as_str);
    let peer = request.extensions().get::<Arc<Connection>>().map(|connection| connection.peer);
    let entry = shared.log.entry(peer, request.method(), route);
    request.extensions_mut().insert(entry.clone());
    let site = guard::check_site(&shared, request.headers());
    let mut response = match (&site, guard::preflight(&request), guard::check_key(&shared, &request)) {
        (Err(failure), ..) => failure.clone().into_response(),
        (_, Some(preflight), _) => preflight,
        (.., Err(failure)) => failure.into_response(),
        _ => next.run(request).await,
    };
    if let Some(failure) = response.extensions_mut().remove::<Failure>() {
        let body = if shared.is_policy { json!({ "detail": failure.message }) } else { failure.for_openai() };
        let advice = match failure.status {
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            StatusCode::TOO_MANY_REQUESTS => Some([(header::RETRY_AFTER, "1")]),
            _ => None,
        };
        response = (failure.status, advice, json_reply(&body)).into_response();
    }
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::VARY, HeaderValue::from_static("origin"));
    headers.extend(site.ok().flatten().map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
    entry.outcome().status = Some(response.status());
    shared.metrics.requests.with_label_values(&[route, response.status().as_str()]).inc();
    response
}
