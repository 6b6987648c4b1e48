//! The HTTP interface: its routes, and who may call them. Every refusal has a reason, in JSON.

mod bodies;
mod handlers;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::handler::Handler;
use axum::http::{StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{self, MethodRouter};
use axum::serve::Listener;
use axum::{Json, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use serde_json::json;
use shardkeep::engine::store::peer::is_bearer;
use tokio::net::TcpListener;
use tokio::time::timeout;

use self::handlers::Api;
use crate::service::{Refusal, Service};
use crate::token::Token;

/// How long a connection may take to send a request's head, or be idle between two requests.
const HEAD_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a request may wait for storage that does not answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(600);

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

    /// For an endpoint that deletes or replaces: it needs the token even on loopback.
    fn guarded(self, token: &Arc<Token>) -> Self {
        let guard = middleware::from_fn_with_state(Arc::clone(token), require_token);
        Self { route: self.route.route_layer(guard), ..self }
    }
}

/// Answers requests until it is dropped. Unlike `axum::serve`, this closes silent connections.
pub(crate) async fn serve(mut listener: TcpListener, service: Arc<Service>, token: Token) {
    let routes = TowerToHyperService::new(router(service, Arc::new(token)));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
    loop {
        let (stream, _) = Listener::accept(&mut listener).await;
        tokio::spawn(http.serve_connection(TokioIo::new(stream), routes.clone()));
    }
}

fn router(service: Arc<Service>, token: Arc<Token>) -> Router {
    let endpoints = [
        Endpoint::post("resolve", handlers::resolve),
        Endpoint::post("finalize", handlers::finalize),
        Endpoint::post("lease", handlers::lease),
        Endpoint::post("prefetch", handlers::prefetch),
        Endpoint::post("delete", handlers::delete).guarded(&token),
        Endpoint::post("hold", handlers::hold),
        Endpoint::post("release", handlers::release),
        // It replaces the metrics by which `Best` chooses what to delete.
        Endpoint::post("add_metrics", handlers::add_metrics).guarded(&token),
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
    if let Token::Given(_) = *token {
        routes = routes.layer(middleware::from_fn_with_state(token, require_token));
    }
    // A layer runs after its own router has chosen a route, so the path is mended in an outer one.
    Router::new()
        .fallback_service(routes)
        .layer(middleware::from_fn(refuse_web_pages))
        .layer(middleware::from_fn(limit_time))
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

async fn limit_time(request: Request, next: Next) -> Response {
    timeout(ANSWER_TIMEOUT, next.run(request)).await.unwrap_or_else(|_| {
        let why = format!("the storage has not answered for {} s", ANSWER_TIMEOUT.as_secs());
        Refusal(StatusCode::SERVICE_UNAVAILABLE, why).into_response()
    })
}

async fn require_token(State(token): State<Arc<Token>>, request: Request, next: Next) -> Response {
    let given = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    if is_bearer(given.unwrap_or_default(), token.secret()) {
        return next.run(request).await;
    }
    // A client that is cut off while it sends its body never sees the refusal.
    let _ = bodies::read(request, 0).await;
    let answer = match &*token {
        Token::Given(_) => json!({"error": "the bearer token is missing or wrong"}),
        Token::Made(file) => json!({
            "error": "this request deletes or replaces, so it needs the service's token. A Client \
                      finds that by itself if it runs under the service's account, on its machine. \
                      Otherwise give both the same SHARDKEEP_TOKEN.",
            "token_file": file.path.to_string_lossy(),
        }),
    };
    (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], Json(answer)).into_response()
}
