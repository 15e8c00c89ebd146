//! Logs that lose their ends and then grow again, as after an unclean leader election.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use millbeck::serdes::Utf8;
use millbeck::{ErrorKind, OffsetReset, StoreBuilder, Topology};

use crate::bed::*;
use crate::brokers::OwnBroker;
use crate::topologies::*;

/// The folder of a topic's one partition, and the lengths that its segments had.
struct Cut(PathBuf, HashMap<PathBuf, u64>);

fn files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

impl Cut {
    /// At the topic's present end, once no transaction is open there.
    async fn at_end(broker: &OwnBroker, topic: &str, records: usize) -> Self {
        until(async || broker.bed().records(topic).await.len() == records).await;
        let folder = broker.directory.path().join(format!("data/{topic}-0"));
        let segments = files(&folder).filter(|file| file.extension().is_some_and(|it| it == "log"));
        let lengths =
            segments.map(|file| (file.clone(), fs::metadata(file).unwrap().len())).collect();
        Self(folder, lengths)
    }

    /// The broker must be down. It rebuilds the other files from the segments.
    fn apply(&self) {
        for file in
            files(&self.0).filter(|file| file.extension().is_some_and(|it| it != "metadata"))
        {
            match self.1.get(&file) {
                Some(&length) => {
                    fs::File::options().write(true).open(file).unwrap().set_len(length).unwrap()
                }
                None => fs::remove_file(file).unwrap(),
            }
        }
    }
}

async fn counter(bed: &Bed) -> Topology {
    let (input, output) = bed.in_and_out(1).await;
    counting(&input, &output, counts_store()).0
}

async fn count_once_more(bed: &Bed, topology: &Topology) {
    bed.produce_keys(&bed.name("in"), 10, 1).await;
    finish(bed.start(topology).await).await;
}

async fn assert_refused(bed: &Bed, topology: &Topology, topic: &str, complaint: &str) {
    let error = within(bed.start(topology).await.failed()).await;
    assert_eq!((error.kind(), error.topic()), (ErrorKind::Topic, Some(topic)), "{error}");
    assert_mentions(&error, &[complaint, &format!("accept.loss.in={topic}")]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn a_log_that_was_cut_short_and_has_grown_again_is_noticed() {
    let mut broker = OwnBroker::new();
    broker.start().await;
    let [of_input, mut of_changelog, of_global, unharmed] = [(); 4].map(|()| broker.bed());
    let (input, changelog) = (of_input.name("in"), of_changelog.name("counts-changelog"));
    let counters = [&of_input, &of_changelog, &unharmed];
    let topologies = futures::future::join_all(counters.map(counter)).await;
    let ((global_in, global_out), rows) =
        (of_global.in_and_out(1).await, of_global.topic("rows", 1).await);
    let mut builder = Topology::builder();
    let store = builder.global_store(&rows, StoreBuilder::key_value("rows", Utf8, Utf8));
    let source = builder.source(&*global_in, Utf8, Utf8);
    builder.sink(&*global_out, source, Utf8, Utf8);
    let with_global = builder.build().unwrap();

    // This one runs throughout, at least once so that no transaction is open at the restart, and has chosen its first offset by `latest`.
    let running = broker.bed();
    let (followed, topology) = (running.name("in"), counter(&running).await);
    let live = running
        .start_with(&topology, |config| {
            config.offset_reset(OffsetReset::Latest).guarantee(GUARANTEES[0])
        })
        .await;
    within(live.drain()).await.unwrap();

    let mut cuts = Vec::new();
    for key in ["kept", "lost"] {
        futures::future::join_all(
            counters.iter().zip(&topologies).map(|(bed, it)| count_once_more(bed, it)),
        )
        .await;
        of_global.produce(&rows, [raw(key, "", 1)]).await;
        running.produce_keys(&followed, 10, 1).await;
        within(live.drain()).await.unwrap();
        for (topic, records) in [(&input, 10), (&followed, 10), (&changelog, 10), (&rows, 1)]
            .into_iter()
            .filter(|_| key == "kept")
        {
            cuts.push(Cut::at_end(&broker, topic, records).await);
        }
    }
    let application = of_global.start(&with_global).await;
    await_sharing(&[&application], 1).await;
    finish(application).await;
    broker.stop().await;
    cuts.iter().for_each(Cut::apply);
    broker.start().await;
    of_input.produce_keys(&input, 10, 3).await;
    of_changelog.produce(&changelog, (0..50).map(|_| raw("other", 1_i64.to_be_bytes(), 1))).await;
    of_global.produce(&rows, ["new", "newer"].map(|key| raw(key, "", 1))).await;

    // The new records at the offsets that were read before are not skipped.
    assert_refused(&of_input, &topologies[0], &input, "cut short at 10").await;
    finish(
        of_input.start_with(&topologies[0], |config| config.set("accept.loss.in", &input)).await,
    )
    .await;
    of_input.assert_counted(&of_input.name("out"), 10, 5).await;

    // A restore would give counts that are too low, so nothing is restored, with the state files or without.
    for _ in 0..2 {
        assert_refused(&of_changelog, &topologies[1], &changelog, "a changelog has been cut short")
            .await;
        of_changelog.lose_state();
    }
    finish(
        of_changelog
            .start_with(&topologies[1], |config| config.set("accept.loss.in", &changelog))
            .await,
    )
    .await;
    count_once_more(&of_changelog, &topologies[1]).await;

    let application = of_global.start(&with_global).await;
    await_sharing(&[&application], 1).await;
    let keys =
        application.store(&store).range(..).await.unwrap().value.into_iter().map(|(key, _)| key);
    assert_eq!(Vec::from_iter(keys), ["kept", "new", "newer"]);
    assert_eq!(finish(application).await.rebuilt_stores, 1);

    // With a reset policy it reads on from the cut, and counts nothing twice.
    running.produce_keys(&followed, 10, 3).await;
    until(async || live.stats().offset_resets > 0).await;
    finish(live).await;
    running.assert_counted(&running.name("out"), 10, 5).await;

    // A new leader alone is no loss.
    unharmed.produce_keys(&unharmed.name("in"), 10, 1).await;
    let stats = finish(unharmed.start(&topologies[2]).await).await;
    assert_eq!((stats.rebuilt_stores, stats.rollbacks), (0, 0));
    unharmed.assert_counted(&unharmed.name("out"), 10, 3).await;
}
