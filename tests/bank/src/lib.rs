//! Moves money between accounts, through an async step, a repartition, a join, a store and a
//! windowed sum. [`audit`] describes its topics.

// A link to `millbeck-chaos`'s library: `cargo package` refuses a dependency that is not published.
pub mod audit;

use std::time::Duration;

use anyhow::{Context as _, bail};
use millbeck::dsl::{FixedKey, Materialized, StreamsBuilder, TimeWindows};
use millbeck::serdes::{I64, Json, Utf8};
use millbeck::{
    Calls, Context, KeyValue, Optimization, Processor, Record, Result, StoreBuilder, Topology,
    Windowed,
};
use millbeck_postgres::Postgres;

use crate::audit::WINDOW_MS;

/// The `application.id`.
pub const ID: &str = "bank";

/// What may differ between runs, and must not change a result.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// Of the windows.
    pub grace: Duration,
    /// Whether the balances are in memory.
    pub in_memory: bool,
    /// Whether the accounts are restored from their topic.
    pub optimized: bool,
    /// How long one in sixteen calls takes.
    pub slow_call: Duration,
}

/// Its number, and what its account gains.
type Leg = (u64, i64);

async fn charge(payer: String, transfer: String, slow: Duration) -> Result<[(String, Leg); 2]> {
    let [number, payee, cents] = Vec::from_iter(transfer.split(' '))[..] else {
        bail!("that is no transfer")
    };
    let (number, cents): (u64, i64) = (number.parse()?, cents.parse()?);
    if number.is_multiple_of(16) {
        tokio::time::sleep(slow).await;
    }
    Ok([(payer, (2 * number, -cents)), (payee.into(), (2 * number + 1, cents - cents / 100))])
}

/// Keeps each account's count of postings, and its balance.
struct Post(KeyValue<String, (i64, i64)>);

impl Processor for Post {
    type In = Record<FixedKey<String>, (Leg, String)>;
    type Out = Record<FixedKey<String>, String>;

    fn process(&mut self, ctx: &mut Context<'_, Self>, record: Self::In) -> Result<()> {
        let (((leg, cents), branch), mut balances) = (&record.value, ctx.store(self.0));
        let (count, balance) = balances.get(&record.key)?.unwrap_or_default();
        let (count, balance) = (count + 1, balance.checked_add(*cents).context("too rich")?);
        balances.put(&record.key, &(count, balance))?;
        let posting = format!("{leg} {cents} {branch} {count} {balance}");
        ctx.forward(record.with_value(posting))
    }
}

/// Two sub-topologies, of which the second has three stores.
pub fn topology(shape: Shape) -> Result<Topology> {
    topology_with(shape, None)
}

/// As [`topology`]. With `postgres`, the postings also go to its table `postings`, and each window's latest sum
/// to `turnover`.
pub fn topology_with(shape: Shape, postgres: Option<&Postgres>) -> Result<Topology> {
    let builder = StreamsBuilder::new();
    let balances = StoreBuilder::key_value("balances", Utf8, Json::new());
    let balances = builder.store(if shape.in_memory { balances.in_memory() } else { balances });
    let accounts = builder.table("accounts", Utf8, Utf8);
    let legs = builder
        .stream("transfers", Utf8, Utf8)
        .flat_map_async(Calls::up_to(64), move |payer, transfer| {
            charge(payer, transfer, shape.slow_call)
        })
        .with_key_serde(Utf8)
        .with_value_serde(Json::<Leg>::new())
        .repartition("legs");
    let postings = legs
        .join_table(&accounts, "branch", |_, leg, branch| Ok((leg, branch)))
        .process_values("post", move |node| {
            let balances = node.attach(&balances);
            move || Post(balances)
        })
        .with_value_serde(Utf8);
    postings.to("postings");
    let windows = TimeWindows::tumbling(Duration::from_millis(WINDOW_MS as u64)).grace(shape.grace);
    let turnover = legs
        .map_values(|_, (_, cents)| Ok(cents.abs()))
        .with_value_serde(I64)
        .group_by_key()
        .windowed_by(windows)
        .reduce(|sum, cents| Ok(sum + cents), Materialized::named("turnover"))
        .to_stream();
    turnover.to("turnover");
    if let Some(postgres) = postgres {
        let table = postgres
            .append_to::<String, String>("postings")
            .column("account", |it| Ok(it.key.clone()))
            .column("posting", |it| Ok(it.value.clone()));
        postings.to_database("postings-table", table);
        let table = postgres
            .upsert_into::<Windowed<String>, Option<i64>>("turnover")
            .key("account", |it| Ok(it.key.key.clone()))
            .key("start", |it| Ok(it.key.start.as_millis()))
            .column("cents", |it| Ok(it.value));
        turnover.to_database("turnover-table", table);
    }
    Ok(builder.build(if shape.optimized { Optimization::ALL } else { Optimization::NONE })?)
}
