//! Enriches orders and sums their revenue, exactly once. `topology.rs` is the application, and
//! `service.rs` serves its state.
//!
//! `orders` runs a few on the in-memory cluster. `orders --config FILE` runs on Kafka until it is
//! interrupted, from `orders` and `customers` to `orders-enriched` and `revenue-by-channel`.

mod service;
#[path = "../support/mod.rs"]
mod support;
mod topology;

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use millbeck::serdes::{I64, Json, TimeWindowed, Utf8};
use millbeck::{Application, Config, Guarantee, MemoryCluster, Record, Result, Timestamp, Topic};
use serde_json::json;
use tokio::net::TcpListener;

use crate::topology::{EnrichedOrder, Order, WINDOW, topology};

/// Enriches orders and sums their revenue with Millbeck.
#[derive(Parser)]
struct Arguments {
    /// Run on Kafka with this .properties file [default: sample orders, in memory]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Serve HTTP here until interrupted [default on Kafka: application.server, or 127.0.0.1:8080]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let Arguments { config: properties, listen } = Arguments::parse();
    let serves = properties.is_some() || listen.is_some();
    support::log(if serves { "info" } else { "warn" });
    let (config, samples) =
        (Config::builder("orders").guarantee(Guarantee::ExactlyOnce), sample_cluster()?);
    let config = match properties {
        Some(properties) => config.standby_replicas(1).properties_file(properties)?,
        None => config.memory_cluster(&samples),
    };
    let checked = config.clone().build()?;
    let topology = topology(checked.optimization())?;
    if !serves {
        let application = Application::start(topology, checked).await?;
        application.drain().await?;
        application.close().await?;
        return show_results(&samples);
    }
    let server = checked.application_server();
    let listener =
        TcpListener::bind(listen.as_deref().or(server).unwrap_or("127.0.0.1:8080")).await?;
    let config = config.application_server(server.unwrap_or(&listener.local_addr()?.to_string()));
    let application = Application::start(topology.clone(), config.build()?).await?;
    service::serve(application, &topology, listener).await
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
