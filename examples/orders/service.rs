//! The application's HTTP side: revenue by channel from any instance, health, metrics and status.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use metrics_exporter_prometheus::PrometheusBuilder;
use millbeck::{Application, Query, Result, Routes, Timestamped, Topology, Windows};
use serde_json::{Value, json};
use tokio::net::TcpListener;

type Revenue = Windows<String, Timestamped<i64>>;

/// While a task is between two instances, a standby may answer that lacks this many updates.
const STANDBY_LAG: u64 = 0;

/// Serves until the process is interrupted and the application has closed.
pub async fn serve(
    application: Application,
    topology: &Topology,
    listener: TcpListener,
) -> Result<()> {
    let metrics = PrometheusBuilder::new().install_recorder()?;
    let store = topology.store::<Revenue>("revenue-store")?;
    let routes = Routes::new(&application).expose(&store);
    let upkeep = metrics.clone();
    let router = Router::new()
        .route("/api/revenue/{*channel}", get(revenue))
        .route("/metrics", get(async move || metrics.render()))
        .merge(routes.health())
        .merge(routes.status_page())
        .merge(routes.router())
        .with_state(routes.store(&store).or_standby(STANDBY_LAG));
    // Histograms gather samples until they are rendered or tidied.
    let tidy = async {
        loop {
            tokio::time::sleep(std::time::Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    };
    tracing::info!("serving http://{}/api/revenue/web", listener.local_addr()?);
    tokio::select! {
        closed = application.run_until(crate::support::interrupted()) => Ok(closed?),
        served = axum::serve(listener, router) => Ok(served?),
        never = tidy => never,
    }
}

/// Each retained window of a channel, open or closed, from the oldest.
async fn revenue(
    State(store): State<Query<Revenue>>,
    Path(channel): Path<String>,
) -> Result<Json<Value>, (StatusCode, String)> {
    let found = store.fetch_range(&channel, ..).await;
    let windows =
        found.map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, error.to_string()))?.value;
    let windows = windows.into_iter().map(|(window, revenue)| {
        json!({ "start": window.start.as_millis(), "end": window.end.as_millis(), "revenue_cents": revenue.value })
    });
    Ok(Json(json!({ "channel": channel, "windows": Vec::from_iter(windows) })))
}
