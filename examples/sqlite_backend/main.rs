//! Keeps account balances in SQLite rather than in redb. Millbeck still does the changelog and the restore.
//!
//! ```sh
//! cargo run --example sqlite_backend
//! ```

mod sqlite;

use millbeck::serdes::{I64, Utf8};
use millbeck::{
    Application, Config, Context, Guarantee, KeyValue, MemoryCluster, Processor, Record, Result,
    StoreBuilder, Timestamp, Topic, Topology,
};

use crate::sqlite::Sqlite;

struct Balance(KeyValue<String, i64>);

impl Processor for Balance {
    type In = Record<String, i64>;
    type Out = ();

    fn process(&mut self, ctx: &mut Context<'_, Self>, payment: Self::In) -> Result<()> {
        let mut balances = ctx.store(self.0);
        let balance = balances.get(&payment.key)?.unwrap_or(0);
        balances.put(&payment.key, &(balance + payment.value))
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut builder = Topology::builder();
    let store = builder.store(
        StoreBuilder::key_value("balances", Utf8, I64)
            .backend(|part| Sqlite::open(&part.directory.join("balances.sqlite"))),
    );
    let payments = builder.source("payments", Utf8, I64);
    let mut node = builder.processor("balance", payments);
    let balances = node.attach(&store);
    let _ = node.build(move || Balance(balances));
    let topology = builder.build()?;

    let cluster = MemoryCluster::new();
    cluster.create_topic("payments", 2)?;
    let (first, second) = (tempfile::tempdir()?, tempfile::tempdir()?);
    for (run, directory) in [("new", &first), ("restarted", &first), ("moved", &second)] {
        let payment = Record::new("ada".to_owned(), 100, Timestamp::now());
        cluster.produce(&Topic::new("payments", Utf8, I64), payment)?;
        let config = Config::builder("bank").guarantee(Guarantee::ExactlyOnce);
        let config = config.memory_cluster(&cluster).state_dir(directory.path()).build()?;
        let application = Application::start(topology.clone(), config).await?;
        application.drain().await?;
        let balance = application.store(&store).get(&"ada".to_owned()).await?.value.unwrap_or(0);
        println!("{run}: balance {balance}, {} restored", application.stats().restored);
        application.close().await?;
    }
    Ok(())
}
