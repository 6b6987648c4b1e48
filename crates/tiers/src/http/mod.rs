//! The HTTP interface: its routes, and who may call them. Every refusal has a reason, in JSON.

mod bodies;
mod handlers;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::handler::Handler;
use axum::http::{StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{self, MethodRouter};
use axum::{Json, Router};
use serde_json::json;
use shardkeep::engine::store::peer::is_bearer;

use self::handlers::Api;
use crate::service::{Refusal, Service};

struct Endpoint {
    method: &'static str,
    name: &'static str,
    route: MethodRouter<Api>,
}

impl Endpoint {
    fn get<T: 'static>(name: &'static str, handler: impl Handler<T, Api>) -> Self {
        Self { method: "GET", name, route: routing::get(handler) }
    }

    fn post<T: 'static>(name: &'static str, handler: impl Handler<T, Api>) -> Self {
        Self { method: "POST", name, route: routing::post(handler) }
    }
}

pub(crate) fn router(service: Arc<Service>, token: Option<String>) -> Router {
    let endpoints = [
        Endpoint::post("resolve", handlers::resolve),
        Endpoint::post("finalize", handlers::finalize),
        Endpoint::post("lease", handlers::lease),
        Endpoint::post("prefetch", handlers::prefetch),
        Endpoint::post("delete", handlers::delete),
        Endpoint::post("hold", handlers::hold),
        Endpoint::post("release", handlers::release),
        Endpoint::post("add_metrics", handlers::add_metrics),
        Endpoint::get("list", handlers::list),
        Endpoint::get("search", handlers::search),
        Endpoint::get("health", handlers::health),
        Endpoint::get("metrics", handlers::metrics),
    ];
    let names = endpoints.iter().map(|endpoint| endpoint.name).collect();
    let known = endpoints.each_ref().map(|e| format!("{} /{}", e.method, e.name)).join(", ");
    let unknown =
        async move || Refusal(StatusCode::NOT_FOUND, format!("the endpoints are {known}"));
    let mut routes = Router::new().fallback(unknown);
    for Endpoint { method, name, route } in endpoints {
        let wrong_method = async move || {
            Refusal(StatusCode::METHOD_NOT_ALLOWED, format!("/{name} takes {method}"))
        };
        routes = routes.route(&format!("/{name}"), route.fallback(wrong_method));
    }
    let mut routes = routes.with_state(Api::new(Arc::clone(&service)));
    if let Some(token) = token {
        routes = routes.layer(middleware::from_fn_with_state(Arc::from(token), require_token));
    }
    // A layer runs after its own router has chosen a route, so the path is mended in an outer one.
    Router::new()
        .fallback_service(routes)
        .layer(middleware::from_fn(refuse_web_pages))
        .layer(middleware::from_fn_with_state(Counter { service, names }, count))
        .layer(middleware::map_request(trim_slashes))
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(json!({"error": self.1}))).into_response()
    }
}

/// A client whose URL ends in a slash asks for `//resolve`.
async fn trim_slashes(mut request: Request) -> Request {
    let path = request.uri().path().trim_matches('/');
    let query = request.uri().query().unwrap_or_default();
    if let Ok(trimmed) = Uri::try_from(format!("/{path}?{query}")) {
        *request.uri_mut() = trimmed;
    }
    request
}

#[derive(Clone)]
struct Counter {
    service: Arc<Service>,
    names: Arc<[&'static str]>,
}

async fn count(State(counter): State<Counter>, request: Request, next: Next) -> Response {
    let path = request.uri().path().trim_start_matches('/');
    let name = counter.names.iter().copied().find(|&name| name == path).unwrap_or("other");
    let response = next.run(request).await;
    *counter.service.requests.lock().entry((name, response.status().as_u16())).or_default() += 1;
    response
}

/// Any web page can make a browser post to loopback, but not without the header `Origin`.
async fn refuse_web_pages(request: Request, next: Next) -> Response {
    if request.headers().contains_key(header::ORIGIN) {
        return Refusal(StatusCode::FORBIDDEN, "web pages may not call this".into())
            .into_response();
    }
    next.run(request).await
}

async fn require_token(State(token): State<Arc<str>>, request: Request, next: Next) -> Response {
    let given = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    if is_bearer(given.unwrap_or_default(), &token) {
        return next.run(request).await;
    }
    let answer = json!({"error": "the bearer token is missing or wrong"});
    (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], Json(answer)).into_response()
}
