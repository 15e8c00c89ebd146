//! A real broker behind a relay that stops a commit halfway, or changes the broker's answers.

use std::process::{Command, Stdio};

use millbeck::serdes::Utf8;
use millbeck::{ConfigBuilder, ErrorKind, StoreBuilder, Topology};
use rdkafka::consumer::Consumer;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;

use crate::bed::*;
use crate::brokers::OwnBroker;
use crate::process::{Process, example};
use crate::relay::Relay;
use crate::topologies::*;

fn through_relay(relay: &Relay, config: ConfigBuilder) -> ConfigBuilder {
    config.bootstrap_servers(&relay.address.to_string())
}

/// Has the next `ListOffsets` answers that give `end` give 1, as a deposed leader's could.
fn understate(relay: &Relay, end: i64, times: usize) -> watch::Receiver<usize> {
    let answer = |offset: i64| [(-1_i64).to_be_bytes(), offset.to_be_bytes()].concat();
    relay.replace(answer(end), answer(1), times)
}

async fn a_kill_during_a_commit_counts_nothing_twice(bed: Bed, relay: &Relay) {
    const OFFSET_COMMIT: u16 = 8;
    const TXN_OFFSET_COMMIT: u16 = 28;
    let ((input, output), changelog) = (bed.in_and_out(1).await, bed.name("counts-changelog"));
    let (topology, _) = counting(&input, &output, counts_store());
    bed.produce_keys(&input, 100, 800).await;
    finish(bed.start(&topology).await).await;
    let logged = bed.broker().watermarks(&changelog).await[0].1;
    bed.produce_keys(&input, 100, 200).await;
    relay.filter_requests(|key| ![OFFSET_COMMIT, TXN_OFFSET_COMMIT].contains(&key));
    let mut command = Command::new(example("instance"));
    command.stdout(Stdio::null()).stderr(Stdio::null()).args([
        format!("application.id={}", bed.id),
        format!("bootstrap.servers={}", relay.address),
        format!("state.dir={}", bed.state.path().display()),
        "session.timeout.ms=3000".into(),
        format!("client.path={}", client_path()),
    ]);
    let process = Process::spawn(&mut command);
    until(async || bed.broker().watermarks(&changelog).await[0].1 > logged).await;
    drop(process);
    relay.filter_requests(|_| true);
    finish(bed.start(&topology).await).await;
    bed.assert_counted(&output, 100, 1000).await;
}

/// A commit's last request is held back until the application has gone on without it. If the broker then took it, it
/// would commit whatever part of a later transaction had been written.
async fn a_delayed_commit_is_fenced(bed: Bed, relay: &Relay, port: u16) {
    const END_TXN: u16 = 26;
    const FENCED: [i16; 2] = [47, 90];
    let (input, output) = bed.in_and_out(1).await;
    let (topology, _) = counting(&input, &output, counts_store());
    let application = bed.start_with(&topology, |config| through_relay(relay, config)).await;
    bed.produce_keys(&input, 1, 1).await;
    within(application.drain()).await.unwrap();
    let (delayed, ()) =
        within(futures::future::join(relay.intercept(END_TXN), bed.produce_keys(&input, 1, 1)))
            .await;
    // In the second transaction protocol, a broker takes a request of the previous epoch for a repeat.
    for _ in 0..2 {
        bed.produce_keys(&input, 1, 1).await;
        within(application.drain()).await.unwrap();
    }

    let mut broker = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    broker
        .write_all(&[&(delayed.len() as u32).to_be_bytes(), &delayed[..]].concat())
        .await
        .unwrap();
    let mut response = vec![0; broker.read_u32().await.unwrap() as usize];
    broker.read_exact(&mut response).await.unwrap();
    // The correlation id, from version 3 on a byte for tags, the throttle time, and then the error code.
    let at = if delayed[3] >= 3 { 9 } else { 8 };
    let code = i16::from_be_bytes([response[at], response[at + 1]]);
    assert!(FENCED.contains(&code), "the broker answered {code}");
    assert_eq!(finish(application).await.rollbacks, 1);
    bed.assert_counted(&output, 1, 4).await;
}

async fn a_damaged_batch_is_an_error_that_names_its_place(bed: Bed, relay: &Relay) {
    let (input, output) = bed.in_and_out(1).await;
    bed.produce(&input, [raw("k", "sound", 1)]).await;
    bed.produce(&input, [raw("k", "a value that is damaged", 1)]).await;
    relay.replace(b"that is damaged".into(), b"that is d4maged".into(), usize::MAX);
    let (topology, _) = counting(&input, &output, counts_store());
    let application = bed.start_with(&topology, |config| through_relay(relay, config)).await;
    let error = within(application.failed()).await;
    assert_eq!(
        (error.kind(), error.topic(), error.offset()),
        (ErrorKind::Topic, Some(&*input), Some(1))
    );
    assert_mentions(&error, &["damaged"]);
}

async fn a_stale_end_does_not_wipe_a_global_store(bed: Bed, relay: &Relay) {
    let ((input, output), rows) = (bed.in_and_out(1).await, bed.topic("rows", 1).await);
    let mut builder = Topology::builder();
    let store = builder.global_store(&rows, StoreBuilder::key_value("rows", Utf8, Utf8));
    let source = builder.source(&*input, Utf8, Utf8);
    builder.sink(&*output, source, Utf8, Utf8);
    let topology = builder.build().unwrap();
    bed.produce_keys(&rows, 777, 1).await;
    finish(bed.start(&topology).await).await;
    let left = understate(relay, 777, 2);
    let application = bed.start_with(&topology, |config| through_relay(relay, config)).await;
    await_sharing(&[&application], 1).await;
    assert_eq!(application.store(&store).range(..).await.unwrap().value.len(), 777);
    assert_eq!((finish(application).await.rebuilt_stores, *left.borrow()), (0, 0));
}

async fn a_stale_end_does_not_cut_a_restore_into_an_empty_directory_short(
    mut bed: Bed,
    relay: &Relay,
) {
    let (input, output) = bed.in_and_out(1).await;
    let (topology, _) = counting(&input, &output, counts_store());
    bed.produce_keys(&input, 555, 1).await;
    finish(bed.start(&topology).await).await;
    bed.lose_state();
    let end = bed.broker().watermarks(&bed.name("counts-changelog")).await[0].1;
    bed.produce_keys(&input, 555, 1).await;
    let left = understate(relay, end, 4);
    finish(bed.start_with(&topology, |config| through_relay(relay, config)).await).await;
    bed.assert_counted(&output, 555, 2).await;
    assert_eq!(*left.borrow(), 0);
}

async fn a_stale_end_does_not_wipe_a_standby(bed: Bed, relay: &Relay) {
    let (input, output) = bed.in_and_out(1).await;
    let (topology, _) = counting(&input, &output, counts_store());
    bed.produce_keys(&input, 777, 1).await;
    finish(bed.start(&topology).await).await;
    let end = bed.broker().watermarks(&bed.name("counts-changelog")).await[0].1;
    // A shadow is a standby of every task. Its other questions take some of the wrong answers.
    let mut left = understate(relay, end, 5);
    let config = through_relay(relay, bed.config()).build().unwrap();
    let shadow = millbeck::Shadow::start(topology, config).await.unwrap();
    while *left.borrow_and_update() > 0 {
        within(shadow.caught_up()).await.unwrap();
    }
    within(shadow.caught_up()).await.unwrap();
    assert_eq!(shadow.handle().stats().rebuilt_stores, 0);
    shadow.close().await.unwrap();
}

async fn a_topic_id_of_zero_is_no_identity(bed: Bed, relay: &Relay) {
    let ((input, output), rows) = (bed.in_and_out(1).await, bed.name("rows"));
    let mut builder = Topology::builder();
    let store = builder.global_store(&rows, StoreBuilder::key_value("rows", Utf8, Utf8));
    let source = builder.source(&*input, Utf8, Utf8);
    builder.sink(&*output, source, Utf8, Utf8);
    let topology = builder.build().unwrap();
    for value in ["old", "new"] {
        bed.topic("rows", 1).await;
        bed.produce(&rows, [raw("k", value, 1)]).await;
        let (client, names) = (bed.broker().consumer("unused"), [rows.clone()]);
        let mut found =
            millbeck_native::describe_topics(client.client(), &names, PATIENCE).unwrap();
        let id = found.remove(0).1.unwrap().id.to_be_bytes();
        let left = relay.replace(id.into(), vec![0; 16], usize::MAX);
        let application = bed.start_with(&topology, |config| through_relay(relay, config)).await;
        await_sharing(&[&application], 1).await;
        assert_eq!(application.store(&store).get(&"k".into()).await.unwrap().value.unwrap(), value);
        finish(application).await;
        assert!(*left.borrow() < usize::MAX);
        bed.broker().delete_topic(&rows).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn halted_commits_stale_ends_and_missing_topic_ids_do_no_harm() {
    let (broker, relay) = OwnBroker::with_relay().await;
    a_kill_during_a_commit_counts_nothing_twice(broker.bed(), &relay).await;
    a_delayed_commit_is_fenced(broker.bed(), &relay, broker.port).await;
    a_damaged_batch_is_an_error_that_names_its_place(broker.bed(), &relay).await;
    a_stale_end_does_not_wipe_a_global_store(broker.bed(), &relay).await;
    a_stale_end_does_not_wipe_a_standby(broker.bed(), &relay).await;
    a_stale_end_does_not_cut_a_restore_into_an_empty_directory_short(broker.bed(), &relay).await;
    a_topic_id_of_zero_is_no_identity(broker.bed(), &relay).await;
}
