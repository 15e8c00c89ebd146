//! Which of an application's threads give way to the service's own.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use crate::bed::*;
use crate::topologies::*;

/// The name and the nice value of the thread with this `stat` file, unless it has ended.
fn thread(stat: impl AsRef<std::path::Path>) -> Option<(String, i32)> {
    let stat = fs::read_to_string(stat).ok()?;
    let (name, fields) = stat.split_once(" (")?.1.rsplit_once(") ")?;
    Some((name.to_owned(), fields.split(' ').nth(16)?.parse().ok()?))
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn threads_that_move_data_give_way_and_the_others_do_not() {
    let (bed, own) = (Bed::kafka(), || thread("/proc/thread-self/stat").unwrap().1);
    let ((input, output), before) = (bed.in_and_out(1).await, own());
    bed.produce_keys(&input, 1, 1).await;
    let application = bed.start(&counting(&input, &output, counts_store()).0).await;
    within(application.drain()).await.unwrap();

    let mut found = BTreeMap::<_, BTreeSet<_>>::new();
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    for (name, nice) in tasks.filter_map(|task| thread(task.path().join("stat"))) {
        found.entry(name).or_default().insert(nice);
    }
    // Another test's thread may have just begun, and not given way yet.
    let of_librdkafka = (client_path() == "librdkafka").then_some("millbeck-delive");
    for name in
        ["millbeck-disk", "millbeck-fetch", "millbeck-produc"].into_iter().chain(of_librdkafka)
    {
        assert_eq!(found[name].last(), Some(&(before + 5).min(19)), "{name}");
    }
    assert_eq!((own(), &found["millbeck-member"]), (before, &BTreeSet::from([before])));
    finish(application).await;
}
