//! A version without watermarks loses the final results that a task was holding back when it takes that task
//! over. So no task holds any back while such a version is in the group.

use rdkafka::consumer::{BaseConsumer, Consumer};
use serde_json::{Value, json};

use super::status::HeldBack;
use super::*;

/// Joins the group, and reports as commit d4cd339 does. It asks for no tasks, since it cannot run them.
async fn join_as_old_version(bed: &Bed) -> BaseConsumer {
    let control = bed.name("millbeck-control");
    let settings = [
        ("group.id", &*bed.id),
        ("client.id", "old"),
        ("partition.assignment.strategy", "cooperative-sticky"),
        ("enable.auto.commit", "false"),
    ];
    let member: BaseConsumer = bed.broker().config(&settings).create().unwrap();
    member.subscribe(&[&control]).unwrap();
    let member_id = eventually(async || {
        member.poll(Duration::ZERO);
        let groups = member.fetch_group_list(Some(&bed.id), PATIENCE).unwrap();
        let mut members = groups.groups().iter().flat_map(|group| group.members());
        members.find(|it| it.client_id() == "old").map(|it| it.id().to_owned())
    })
    .await;

    let values = bed.records(&control).await.into_iter().filter_map(|record| record.value);
    let mut values = values.map(|value| serde_json::from_slice::<Value>(&value).unwrap());
    let mut report = values.find(|value| value["wiring"].is_object()).unwrap();
    report.as_object_mut().unwrap().remove("wiring");
    (report["leaving"], report["transactional_id"]) = (json!(true), Value::Null);
    (report["tasks"], report["claims"]) = (json!([]), json!([]));
    bed.produce(&control, [raw(&member_id, report.to_string(), Timestamp::now().as_millis())])
        .await;
    member
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn final_results_that_are_held_back_come_once_it_has_joined() {
    let bed = Bed::kafka();
    let HeldBack { running, paused, task, time, .. } = HeldBack::on(&bed).await;
    until(async || {
        let written = bed.records(&bed.name("counts-changelog")).await;
        written.iter().any(|row| row.timestamp.as_millis() == time + millis(HOUR))
    })
    .await;
    assert_eq!(results(&bed).await, []);

    let old = join_as_old_version(&bed).await;
    let finals = eventually(async || {
        old.poll(Duration::ZERO);
        Some(results(&bed).await).filter(|finals| !finals.is_empty())
    });
    assert_eq!(finals.await, [((key_in(task.partition, 2), time), 2)]);
    crate::kafka::blocking(move || drop(old)).await;
    paused.resume();
    tokio::join!(finish(running), finish(paused));
}
