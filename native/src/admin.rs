//! Admin requests, each of which blocks until it is answered or its timeout ends.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::ptr;
use std::time::Duration;

use rdkafka::client::Client;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::types::RDKafkaErrorCode as Code;
use rdkafka::{ClientContext, bindings as c};

use crate::{Failure, GroupMetadata, Owned, c_string, check, codes, items, millis, string};

/// The longest timeout that librdkafka allows an admin request. librdkafka aborts the process if it reaches a
/// coordinator just after the request for that coordinator has expired (confluentinc/librdkafka#4605), so a
/// request to a coordinator must outlive our wait.
const LONGEST_LIFE: Duration = Duration::from_secs(3600);

/// Has `send` make one admin request, with the options and the queue that it is given, and gives the
/// event that answers it within `wait`. The request expires after `life`.
fn administer<C: ClientContext>(
    client: &Client<C>,
    life: Duration,
    wait: Duration,
    send: impl FnOnce(*const c::rd_kafka_AdminOptions_t, *mut c::rd_kafka_queue_t),
) -> Result<Owned<c::rd_kafka_event_t>, Failure> {
    let (client, mut complaint) = (client.native_ptr(), [0; 256]);
    // SAFETY: the client is alive, we own all that is made here, and the event is checked for null.
    unsafe {
        let options =
            c::rd_kafka_AdminOptions_new(client, c::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_ANY);
        let options = Owned(options, c::rd_kafka_AdminOptions_destroy);
        let (text, room) = (complaint.as_mut_ptr(), complaint.len());
        c::rd_kafka_AdminOptions_set_request_timeout(options.0, millis(life), text, room);
        let queue = Owned(c::rd_kafka_queue_new(client), c::rd_kafka_queue_destroy);
        send(options.0, queue.0);
        let event = c::rd_kafka_queue_poll(queue.0, millis(wait));
        if event.is_null() {
            return Err((Code::OperationTimedOut, "no answer".into()));
        }
        let event = Owned(event, c::rd_kafka_event_destroy);
        match codes::of_event(event.0) {
            Code::NoError => Ok(event),
            code => Err((code, string(c::rd_kafka_event_error_string(event.0)))),
        }
    }
}

/// What a broker tells of a topic.
#[derive(Clone, Copy, Debug)]
pub struct TopicDescription {
    /// 0 if the broker has no topic ids.
    pub id: u128,
    /// The number of its partitions.
    pub partitions: u32,
    /// The fewest replicas that any partition has. A partition that is being reassigned has more for a while.
    pub replicas: u32,
}

/// A topic's description, or why it cannot be had.
pub type Description = Result<TopicDescription, Failure>;

/// Asks a broker about `topics`, which must be distinct, and gives each name with its description.
pub fn describe_topics<C: ClientContext>(
    client: &Client<C>,
    topics: &[String],
    timeout: Duration,
) -> Result<Vec<(String, Description)>, Failure> {
    let names = topics.iter().map(|topic| c_string(topic)).collect::<Result<Vec<_>, _>>()?;
    let mut pointers: Vec<*const c_char> = names.iter().map(|name| name.as_ptr()).collect();
    // SAFETY: librdkafka copies the request's arguments. The event answers this kind of request, and
    // owns all that is read from it.
    unsafe {
        let wanted =
            c::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
        let wanted = Owned(wanted, c::rd_kafka_TopicCollection_destroy);
        // Waits past the request's end, for an error that names the cause.
        let wait = timeout + Duration::from_secs(1);
        let event = administer(client, timeout, wait, |options, queue| {
            c::rd_kafka_DescribeTopics(client.native_ptr(), wanted.0, options, queue);
        })?;
        let (result, mut count) = (c::rd_kafka_event_DescribeTopics_result(event.0), 0);
        let first = c::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        let describe = |&topic: &*const c::rd_kafka_TopicDescription_t| {
            let description = check(c::rd_kafka_TopicDescription_error(topic)).map(|()| {
                let (id, mut partitions) = (c::rd_kafka_TopicDescription_topic_id(topic), 0);
                let first = c::rd_kafka_TopicDescription_partitions(topic, &mut partitions);
                let replicas = items(first, partitions).unwrap_or_default().iter().map(|&it| {
                    let mut replicas = 0;
                    c::rd_kafka_TopicPartitionInfo_replicas(it, &mut replicas);
                    replicas as u32
                });
                let high = c::rd_kafka_Uuid_most_significant_bits(id).cast_unsigned();
                let low = c::rd_kafka_Uuid_least_significant_bits(id).cast_unsigned();
                TopicDescription {
                    id: u128::from(high) << 64 | u128::from(low),
                    partitions: partitions as u32,
                    replicas: replicas.min().unwrap_or(0),
                }
            });
            (string(c::rd_kafka_TopicDescription_name(topic)), description)
        };
        Ok(items(first, count).unwrap_or_default().iter().map(describe).collect())
    }
}

/// Gives a topic these settings, and leaves its others as they are.
pub fn alter_topic<C: ClientContext>(
    client: &Client<C>,
    topic: &str,
    settings: &BTreeMap<String, String>,
    timeout: Duration,
) -> Result<(), Failure> {
    use c::rd_kafka_AlterConfigOpType_t::RD_KAFKA_ALTER_CONFIG_OP_TYPE_SET as SET;
    let name = c_string(topic)?;
    // SAFETY: as in `describe_topics`.
    unsafe {
        let kind = c::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC;
        let resource = c::rd_kafka_ConfigResource_new(kind, name.as_ptr());
        let resource = Owned(resource, c::rd_kafka_ConfigResource_destroy);
        for (key, value) in settings {
            let (key, value) = (c_string(key)?, c_string(value)?);
            let (key, value) = (key.as_ptr(), value.as_ptr());
            let error =
                c::rd_kafka_ConfigResource_add_incremental_config(resource.0, key, SET, value);
            check(Owned(error, c::rd_kafka_error_destroy).0)?;
        }
        let wait = timeout + Duration::from_secs(1);
        let event = administer(client, timeout, wait, |options, queue| {
            let (client, mut wanted) = (client.native_ptr(), [resource.0]);
            c::rd_kafka_IncrementalAlterConfigs(client, wanted.as_mut_ptr(), 1, options, queue);
        })?;
        let (result, mut count) = (c::rd_kafka_event_IncrementalAlterConfigs_result(event.0), 0);
        let first = c::rd_kafka_IncrementalAlterConfigs_result_resources(result, &mut count);
        items(first, count).unwrap_or_default().iter().try_for_each(|&altered| {
            match codes::of_resource(altered) {
                Code::NoError => Ok(()),
                code => Err((code, string(c::rd_kafka_ConfigResource_error_string(altered)))),
            }
        })
    }
}

/// A consumer group, as its coordinator has it.
#[derive(Default)]
pub struct GroupDescription {
    /// False also for a group of a kind that librdkafka does not know, such as a streams group.
    pub exists: bool,
    /// Whether it has members, and they are not rebalancing.
    pub stable: bool,
    /// The assignor that its members have agreed on, if they have.
    pub assignor: String,
    /// Its members' ids.
    pub members: Vec<String>,
}

/// Asks a group's coordinator about it.
pub fn describe_group<C: ClientContext>(
    client: &Client<C>,
    group: &str,
    timeout: Duration,
) -> Result<GroupDescription, Failure> {
    use c::rd_kafka_consumer_group_state_t::{
        RD_KAFKA_CONSUMER_GROUP_STATE_DEAD as DEAD, RD_KAFKA_CONSUMER_GROUP_STATE_STABLE as STABLE,
    };
    let name = c_string(group)?;
    // SAFETY: as in `describe_topics`.
    unsafe {
        let event = administer(client, LONGEST_LIFE, timeout, |options, queue| {
            c::rd_kafka_DescribeConsumerGroups(
                client.native_ptr(),
                &mut name.as_ptr(),
                1,
                options,
                queue,
            );
        })?;
        let (result, mut count) = (c::rd_kafka_event_DescribeConsumerGroups_result(event.0), 0);
        let first = c::rd_kafka_DescribeConsumerGroups_result_groups(result, &mut count);
        let Some(&[group]) = items(first, count) else { return Ok(GroupDescription::default()) };
        check(c::rd_kafka_ConsumerGroupDescription_error(group))?;
        let members = (0..c::rd_kafka_ConsumerGroupDescription_member_count(group))
            .map(|index| c::rd_kafka_ConsumerGroupDescription_member(group, index))
            .map(|member| string(c::rd_kafka_MemberDescription_consumer_id(member)));
        let state = c::rd_kafka_ConsumerGroupDescription_state(group);
        Ok(GroupDescription {
            exists: state != DEAD,
            stable: state == STABLE,
            assignor: string(c::rd_kafka_ConsumerGroupDescription_partition_assignor(group)),
            members: members.collect(),
        })
    }
}

/// Every offset that a group has committed, with its topic and partition. It waits for no transaction.
///
/// The consumer must have a `group.id`, which may be another: when the coordinator has moved,
/// librdkafka tells the asker's own group, without looking whether there is one
/// (confluentinc/librdkafka#5040).
pub fn group_offsets<C: ConsumerContext>(
    consumer: &BaseConsumer<C>,
    group: &str,
    timeout: Duration,
) -> Result<Vec<(String, i32, i64)>, Failure> {
    GroupMetadata::of(consumer)
        .ok_or((Code::InvalidArgument, "the consumer has no group".into()))?;
    let (client, name) = (consumer.client(), c_string(group)?);
    // SAFETY: as in `describe_topics`. A null list of partitions asks for all of them.
    unsafe {
        let wanted = c::rd_kafka_ListConsumerGroupOffsets_new(name.as_ptr(), ptr::null());
        let wanted = Owned(wanted, c::rd_kafka_ListConsumerGroupOffsets_destroy);
        let event = administer(client, LONGEST_LIFE, timeout, |options, queue| {
            let (client, mut wanted) = (client.native_ptr(), [wanted.0]);
            c::rd_kafka_ListConsumerGroupOffsets(client, wanted.as_mut_ptr(), 1, options, queue);
        })?;
        let (result, mut count) = (c::rd_kafka_event_ListConsumerGroupOffsets_result(event.0), 0);
        let first = c::rd_kafka_ListConsumerGroupOffsets_result_groups(result, &mut count);
        let Some(&[group]) = items(first, count) else { return Ok(Vec::new()) };
        check(c::rd_kafka_group_result_error(group))?;
        let list = c::rd_kafka_group_result_partitions(group).as_ref();
        let entries = list.and_then(|list| items(list.elems, list.cnt.try_into().ok()?));
        committed_among(
            entries.unwrap_or_default().iter().map(|entry| {
                (string(entry.topic), entry.partition, entry.offset, entry.err as i32)
            }),
        )
    }
}

/// The offsets in an answer that has a topic, a partition, an offset and an error code for each partition. One that has
/// failed has no offset there, and must not pass for one that was never committed.
fn committed_among(
    entries: impl Iterator<Item = (String, i32, i64, i32)>,
) -> Result<Vec<(String, i32, i64)>, Failure> {
    let mut offsets = Vec::new();
    for (topic, partition, offset, error) in entries {
        match codes::from_number(error) {
            // The offsets of a deleted topic are void.
            Code::UnknownTopicOrPartition => {}
            Code::NoError => offsets.extend((offset >= 0).then_some((topic, partition, offset))),
            code => return Err((code, format!("partition {partition} of {topic:?}"))),
        }
    }
    Ok(offsets)
}

#[test]
fn a_partition_that_has_failed_is_not_taken_for_one_without_an_offset() {
    let answer = |last: Code| {
        let entries = [(0, 7, Code::NoError), (1, -1, Code::NoError), (2, -1, last)].into_iter();
        committed_among(entries.map(|(at, offset, code)| ("in".into(), at, offset, code as i32)))
    };
    assert_eq!(answer(Code::UnknownTopicOrPartition), Ok(vec![("in".into(), 0, 7)]));
    let refused = Code::TopicAuthorizationFailed;
    assert_eq!(answer(refused), Err((refused, "partition 2 of \"in\"".into())));
}
