//! Enriches orders and sums their revenue, exactly once. `topology.rs` is the application.
//!
//! `orders` runs a few on the in-memory cluster. `orders --config FILE` runs on Kafka until it is
//! interrupted, from `orders` and `customers` to `orders-enriched` and `revenue-by-channel`.

#[path = "../support/mod.rs"]
mod support;
mod topology;

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use millbeck::serdes::{I64, Json, TimeWindowed, Utf8};
use millbeck::{Application, Config, Guarantee, MemoryCluster, Record, Result, Timestamp, Topic};
use serde_json::json;

use crate::topology::{EnrichedOrder, Order, WINDOW, topology};

/// Enriches orders and sums their revenue with Millbeck.
#[derive(Parser)]
struct Arguments {
    /// Run on Kafka with this .properties file [default: sample orders, in memory]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let properties = Arguments::parse().config;
    support::log(if properties.is_some() { "info" } else { "warn" });
    let config = Config::builder("orders").guarantee(Guarantee::ExactlyOnce);

    if let Some(properties) = properties {
        let application = start(config.properties_file(properties)?.build()?).await?;
        return Ok(application.run_until(support::interrupted()).await?);
    }
    let cluster = sample_cluster()?;
    let application = start(config.memory_cluster(&cluster).build()?).await?;
    application.drain().await?;
    application.close().await?;
    show_results(&cluster)
}

async fn start(config: Config) -> Result<Application> {
    Ok(Application::start(topology(config.optimization())?, config).await?)
}

fn sample_cluster() -> Result<MemoryCluster> {
    let cluster = MemoryCluster::new();
    // With one partition, the last order closes every channel's window.
    for topic in ["orders", "customers", "orders-enriched", "revenue-by-channel"] {
        cluster.create_topic(topic, 1)?;
    }
    let start = Timestamp::from_millis(1_700_000_100_000);
    for (id, name) in [("c1", "Harbour Books"), ("c2", "Hill Bakery")] {
        let customer = Record::new(id.into(), json!({ "name": name }), start);
        cluster.produce(&Topic::new("customers", Utf8, Json::new()), customer)?;
    }
    for (second, id, customer_id, status, channel, amount_cents) in [
        (0, "o1", "c1", "PLACED", "web", 1000),
        (10, "o2", "c2", "PLACED", "shop", 450),
        (20, "o1", "c1", "PAID", "web", 1000),
        (30, "o2", "c2", "PAID", "shop", 450),
        (310, "o4", "c1", "PAID", "web", 700),
        // Out of order, and within its window's grace.
        (290, "o3", "c2", "PAID", "web", 2500),
        (360, "o5", "c2", "PAID", "shop", 300),
    ] {
        let [id, customer_id, status, channel] =
            [id, customer_id, status, channel].map(String::from);
        let order = Order { id, customer_id, status, channel, amount_cents };
        let record = Record::new(order.id.clone(), order, start + Duration::from_secs(second));
        cluster.produce(&Topic::new("orders", Utf8, Json::new()), record)?;
    }
    Ok(cluster)
}

fn show_results(cluster: &MemoryCluster) -> Result<()> {
    for enriched in cluster.records(&Topic::new("orders-enriched", Utf8, Json::new()))? {
        let EnrichedOrder { order, customer } = enriched.value;
        println!("order {} was placed by {}", order.id, customer["name"]);
    }
    let revenue = Topic::new("revenue-by-channel", TimeWindowed::new(Utf8, WINDOW), I64);
    for Record { key: window, value: cents, .. } in cluster.records(&revenue)? {
        println!("{} took {cents} cents in the five minutes from {}", window.key, window.start);
    }
    Ok(())
}
