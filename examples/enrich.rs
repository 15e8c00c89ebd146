//! Asks an HTTP service about each record, with many calls in flight. It runs that service itself.
//!
//! `enrich` runs some visits on the in-memory cluster. `enrich --config FILE` runs on Kafka until it
//! is interrupted, from `visits` (a user's name as the key, a page as the value) to `visits-enriched`.

mod support;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use axum::routing::post;
use clap::Parser;
use millbeck::dsl::StreamsBuilder;
use millbeck::serdes::{Json, Utf8};
use millbeck::{
    Application, Calls, Config, Guarantee, MemoryCluster, Optimization, Record, Result, Timestamp,
    Topic, Topology,
};
use serde_json::{Value, json};

const VISITS: usize = 2000;
const LATENCY: Duration = Duration::from_millis(10);

/// Enriches visits from an HTTP service with Millbeck.
#[derive(Parser)]
struct Arguments {
    /// Run on Kafka with this .properties file [default: sample visits, in memory]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

fn topology(url: String) -> Result<Topology> {
    let client = reqwest::Client::builder().no_proxy().build()?;
    let calls = Calls::up_to(64).retries(3).attempt_timeout(Duration::from_secs(5));
    let builder = StreamsBuilder::new();
    builder
        .stream("visits", Utf8, Utf8)
        .map_values_async(calls, move |user, page| {
            let request = client.post(&url).body(user);
            async move {
                let profile: Value = request.send().await?.error_for_status()?.json().await?;
                Ok(json!({ "page": page, "profile": profile }))
            }
        })
        .with_value_serde(Json::new())
        .to("visits-enriched");
    Ok(builder.build(Optimization::default())?)
}

/// Starts a slow service on loopback, and gives its URL.
async fn profile_service() -> Result<String> {
    let profile = async |user: String| {
        tokio::time::sleep(LATENCY).await;
        axum::Json(json!({ "name": user.to_uppercase() }))
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/profile", listener.local_addr()?);
    tokio::spawn(
        axum::serve(listener, axum::Router::new().route("/profile", post(profile))).into_future(),
    );
    Ok(url)
}

#[tokio::main]
async fn main() -> Result<()> {
    let properties = Arguments::parse().config;
    support::log(if properties.is_some() { "info" } else { "warn" });
    let topology = topology(profile_service().await?)?;
    let config = Config::builder("enrich").guarantee(Guarantee::ExactlyOnce);
    if let Some(properties) = properties {
        let application =
            Application::start(topology, config.properties_file(properties)?.build()?).await?;
        return Ok(application.run_until(support::interrupted()).await?);
    }

    let cluster = MemoryCluster::new();
    cluster.create_topic("visits", 1)?;
    cluster.create_topic("visits-enriched", 1)?;
    for number in 0..VISITS {
        let visit = Record::new(
            format!("user-{}", number % 500),
            format!("/page/{number}"),
            Timestamp::now(),
        );
        cluster.produce(&Topic::new("visits", Utf8, Utf8), visit)?;
    }
    let began = Instant::now();
    let application =
        Application::start(topology, config.memory_cluster(&cluster).build()?).await?;
    application.drain().await?;
    application.close().await?;
    let enriched = cluster.records(&Topic::new("visits-enriched", Utf8, Json::<Value>::new()))?;
    enriched.iter().take(3).for_each(|visit| println!("{}: {}", visit.key, visit.value));
    println!(
        "{} visits, with a call of {LATENCY:?} each, took {:.1?}",
        enriched.len(),
        began.elapsed()
    );
    Ok(())
}
