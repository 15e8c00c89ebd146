//! `Routes`: serves the queries that other instances have forwarded, and the health checks. A *hop* is one
//! forwarded request.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::DefaultBodyLimit;
use axum::http::{self, HeaderMap, StatusCode};
use axum::middleware::{Next, from_fn};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures::FutureExt;
use futures::future::BoxFuture;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use millbeck_core::{Error, ErrorKind};
use millbeck_processor::store::Store;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::app::handle::Handle;
use crate::cluster::Result;
use crate::observe::State;
use crate::query::request::{Reply, Request};
use crate::query::{Query, Queryable, Remote, local};

pub(super) const PATH: &str = "/millbeck/v1/query";
pub(super) const TOKEN_HEADER: &str = "millbeck-token";
pub(super) const NO_TOKEN: &str = "only the application's own instances may ask";
/// Room for the largest key, in base64.
const MAX_REQUEST_BYTES: usize = 2 << 20;

pub(super) type Transport = dyn Fn(http::Request<Body>) -> BoxFuture<'static, anyhow::Result<http::Response<Body>>>
    + Send
    + Sync;

#[derive(Serialize, Deserialize)]
pub(super) struct Hop {
    /// The sender's `application.id`. An address can pass to another application, which may have a store of
    /// the same name.
    pub(super) application: String,
    pub(super) request: Request,
}

/// An application's HTTP routes, and the client that forwards queries to its other instances.
///
/// Serve [`router`](Self::router) at each instance's `application.server`. `Routes` is cheap to clone.
#[derive(Clone)]
#[must_use]
pub struct Routes {
    pub(super) handle: Handle,
    pub(super) exposed: Arc<BTreeSet<String>>,
    pub(super) prefix: String,
    pub(super) headers: HeaderMap,
    pub(super) transport: Arc<Transport>,
}

impl Routes {
    /// Creates the routes, with no store exposed yet.
    pub fn new(handle: &Handle) -> Self {
        let client = Client::builder(TokioExecutor::new()).build_http();
        let send = move |request| {
            client.request(request).map(|response| Ok(response?.map(Body::new))).boxed()
        };
        let (exposed, prefix, headers) = Default::default();
        Self { handle: handle.clone(), exposed, prefix, headers, transport: Arc::new(send) }
    }

    /// Lets the application's other instances read this store.
    pub fn expose<S>(mut self, store: &Store<S>) -> Self {
        Arc::make_mut(&mut self.exposed).insert(store.name().to_owned());
        self
    }

    /// Declares that every instance nests the router under `prefix`, such as `/internal`.
    pub fn nested_under(self, prefix: &str) -> Self {
        Self { prefix: prefix.trim_end_matches('/').to_owned(), ..self }
    }

    /// Adds `headers` to each forwarded query, for any middleware around the other instance's router. They
    /// can carry the service's own credentials, or the caller's.
    pub fn with_headers(mut self, headers: HeaderMap) -> Self {
        self.headers.extend(headers);
        self
    }

    /// Forwards queries with `send` instead of plain HTTP, for example to use TLS. The URIs that `send`
    /// gets still begin with `http://`.
    pub fn transport<F>(
        self,
        send: impl Fn(http::Request<Body>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = anyhow::Result<http::Response<Body>>> + Send + 'static,
    {
        Self { transport: Arc::new(move |request| send(request).boxed()), ..self }
    }

    /// A router with `POST /millbeck/v1/query`, through which other instances read the exposed stores. They
    /// authenticate with a token from the control topic, and anyone else gets 401.
    pub fn router<S: Clone + Send + Sync + 'static>(&self) -> Router<S> {
        let routes = self.clone();
        let serve = async move |Json(hop): Json<Hop>| {
            routes.serve(hop).await.map(Json).map_err(|error| {
                let status = match error.kind() {
                    ErrorKind::NotReady | ErrorKind::Elsewhere | ErrorKind::Closed => {
                        StatusCode::SERVICE_UNAVAILABLE
                    }
                    ErrorKind::Query => StatusCode::BAD_REQUEST,
                    _ => StatusCode::INTERNAL_SERVER_ERROR,
                };
                (status, error.to_string())
            })
        };
        let routes = self.clone();
        let guard = from_fn(move |request: http::Request<Body>, next: Next| {
            let is_known = routes.is_from_an_instance(request.headers());
            async move {
                if is_known {
                    Ok(next.run(request).await)
                } else {
                    Err((StatusCode::UNAUTHORIZED, NO_TOKEN))
                }
            }
        });
        Router::new()
            .route(PATH, post(serve).layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES)).layer(guard))
    }

    fn is_from_an_instance(&self, headers: &HeaderMap) -> bool {
        // Compare the tokens as integers, so that the timing does not reveal how much of a guess was right.
        let number = |text: &[u8]| Uuid::try_parse_ascii(text).ok().map(|it| it.as_u128());
        let own = self.handle.group.query_token.as_ref().and_then(|it| number(it.0.as_bytes()));
        own.is_some() && own == headers.get(TOKEN_HEADER).and_then(|it| number(it.as_bytes()))
    }

    /// A router with two health checks. The body of each response names the application's state.
    ///
    /// - `GET /health/live` fails once the application has stopped.
    /// - `GET /health/ready` succeeds while it is [`Running`](State::Running) and is not stalled on a
    ///   serde or a database.
    pub fn health<S: Clone + Send + Sync + 'static>(&self) -> Router<S> {
        let probe = |passes: fn(State, bool) -> bool| {
            let handle = self.handle.clone();
            get(async move || {
                let (state, stalled_on) = (handle.state(), handle.stalled_on());
                let waiting = stalled_on.map(|it| format!(", and waiting for {it}"));
                (
                    if passes(state, stalled_on.is_some()) {
                        StatusCode::OK
                    } else {
                        StatusCode::SERVICE_UNAVAILABLE
                    },
                    format!("{state:?}{}", waiting.unwrap_or_default()),
                )
            })
        };
        Router::new()
            .route(
                "/health/live",
                probe(|state, _| !matches!(state, State::Closed | State::Failed)),
            )
            .route(
                "/health/ready",
                probe(|state, is_stalled| state == State::Running && !is_stalled),
            )
    }

    /// A router with `GET /status`, a page for operators. It shows the topology with this instance's rates,
    /// each instance's tasks, the lag and the restores.
    ///
    /// The page loads nothing from other hosts, and shows names but no records. It has no authentication,
    /// so put your own middleware around it.
    pub fn status_page<S: Clone + Send + Sync + 'static>(&self) -> Router<S> {
        crate::http::status_page::router(self.handle.clone())
    }

    /// A query on an exposed store, which reads each partition from whichever instance has it. Reads are
    /// retried while a task moves or restores, until the query's [`timeout`](Query::timeout).
    pub fn store<S: Queryable>(&self, store: &Store<S>) -> Query<S::Kind> {
        let mut query = self.handle.store(store);
        query.remote = Some(Arc::new(self.clone()));
        query
    }

    async fn serve(&self, Hop { application, request }: Hop) -> Result<Reply> {
        if application != self.handle.app.config.application_id() {
            return Err(Error::new(ErrorKind::NotReady, "this is another application"));
        }
        self.check_exposed(&request.store)?;
        local::answer(&self.handle.queries, &request).await
    }
}

// Leave out the headers, which hold credentials.
impl std::fmt::Debug for Routes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Routes").field("exposed", &self.exposed).finish_non_exhaustive()
    }
}
