//! The `orders` example as a process.

use std::process::Command;

use serde_json::{Value, json};

use crate::bed::{eventually, long, raw};
use crate::process::{Process, example};

#[test]
fn it_shows_its_sample_orders() {
    let output = Command::new(example("orders")).output().unwrap();
    assert!(output.status.success());
    assert_eq!(
        Vec::from_iter(String::from_utf8(output.stdout).unwrap().lines()),
        [
            r#"order o1 was placed by "Harbour Books""#,
            r#"order o2 was placed by "Hill Bakery""#,
            "shop took 450 cents in the five minutes from 1700000100000",
            "web took 3500 cents in the five minutes from 1700000100000",
        ]
    );
}

/// The example's topics have fixed names, so it gets a broker of its own.
#[tokio::test]
async fn it_runs_on_a_broker() {
    let mut broker = crate::brokers::OwnBroker::new();
    broker.start().await;
    let bed = broker.bed();
    for topic in ["orders", "customers", "orders-enriched", "revenue-by-channel"] {
        bed.broker().create_topic(topic, 3, &[]).await;
    }
    let order = |status, cents, millis| {
        let order = json!({"id": "o", "customer_id": "c", "status": status, "channel": "web", "amount_cents": cents});
        raw("o", order.to_string(), millis)
    };
    bed.produce("customers", [raw("c", r#"{"tier":"gold"}"#, 1)]).await;
    let paid = [order("PAID", 1000, 2), order("PAID", 2500, 3), order("PAID", 1, 360_000)];
    bed.produce("orders", [order("PLACED", 1000, 1)].into_iter().chain(paid)).await;

    let (file, address) = (bed.state.path().join("orders.properties"), &bed.broker().address);
    let properties =
        format!("bootstrap.servers={address}\nstate.dir={}", bed.state.path().display());
    std::fs::write(&file, properties).unwrap();
    let mut process = Process::spawn(Command::new(example("orders")).arg("--config").arg(file));
    eventually(async || bed.records("revenue-by-channel").await.pop()).await;
    process.signal("TERM");
    assert!(process.ended().await.success());

    let revenue = bed.records("revenue-by-channel").await;
    let revenue =
        Vec::from_iter(revenue.iter().map(|it| (it.key.clone().unwrap(), long(&it.value))));
    assert_eq!(revenue, [(b"web\0\0\0\0\0\0\0\0".to_vec(), 3500)]);
    let [enriched] = &bed.values("orders-enriched").await[..] else { panic!("not one order") };
    assert_eq!(serde_json::from_str::<Value>(enriched).unwrap()["customer"]["tier"], "gold");
}
