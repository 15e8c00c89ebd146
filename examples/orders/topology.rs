//! Placed orders get their customer, and paid ones are summed by channel.

use std::time::Duration;

use millbeck::dsl::{Materialized, StreamsBuilder, TimeWindows};
use millbeck::serdes::{I64, Json, Nullable, Utf8};
use millbeck::{Optimization, Result, Topology};
use serde::{Deserialize, Serialize};

pub const WINDOW: Duration = Duration::from_secs(5 * 60);
pub const GRACE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    pub id: String,
    pub customer_id: String,
    pub status: String,
    pub channel: String,
    pub amount_cents: i64,
}

/// Whatever JSON the topic `customers` has under a customer's id.
pub type Customer = serde_json::Value;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EnrichedOrder {
    pub order: Order,
    pub customer: Customer,
}

pub fn topology(optimization: Optimization) -> Result<Topology> {
    let builder = StreamsBuilder::new();
    let orders = builder.stream("orders", Nullable(Utf8), Json::<Order>::new());
    let customers = builder.global_table("customers", Utf8, Json::<Customer>::new(), "customers");

    orders
        .filter(|_, order| Ok(order.status == "PLACED"))
        .join_global(
            &customers,
            |_, order| Ok(order.customer_id.clone()),
            |_, order, customer| Ok(EnrichedOrder { order, customer }),
        )
        .with_value_serde(Json::new())
        .to("orders-enriched");

    orders
        .filter(|_, order| Ok(order.status == "PAID"))
        .group_by(|_, order| Ok(order.channel.clone()), Utf8)
        .windowed_by(TimeWindows::tumbling(WINDOW).grace(GRACE))
        .emit_on_close()
        .aggregate(|| 0, add_amount, Materialized::named("revenue-store").value_serde(I64))
        .updates()
        .to("revenue-by-channel");

    Ok(builder.build(optimization)?)
}

#[allow(clippy::ptr_arg, reason = "an adder is given a reference to the key's own type")]
fn add_amount(channel: &String, order: &Order, revenue: i64) -> Result<i64> {
    let sum = revenue.checked_add(order.amount_cents);
    sum.ok_or_else(|| anyhow::anyhow!("the order {:?} overflows {channel:?}'s revenue", order.id))
}
