//! A page to try the model on. It loads nothing from elsewhere, and uses the routes that any client has.

use axum::Router;
use axum::http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;

const POLICY: &str = "default-src 'self'; img-src data:; frame-ancestors 'none'";
const SCRIPT: &str = concat!(
    include_str!("common.js"),
    include_str!("client.js"),
    include_str!("language.js"),
    include_str!("policy.js"),
    include_str!("main.js"),
);

pub fn page() -> Response {
    ([(CONTENT_SECURITY_POLICY, POLICY)], Html(include_str!("page.html"))).into_response()
}

pub fn assets() -> Router {
    Router::new()
        .route("/page.css", get(([(CONTENT_TYPE, "text/css; charset=utf-8")], include_str!("page.css"))))
        .route("/page.js", get(([(CONTENT_TYPE, "text/javascript; charset=utf-8")], SCRIPT)))
}
