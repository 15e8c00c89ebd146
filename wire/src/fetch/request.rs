//! Builds fetch requests, and keeps a *fetch session* (KIP-227). In a session the broker remembers the
//! partitions, so a request lists only those that have changed, and a response only those with news.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use uuid::Uuid;

use super::FetchSettings;
use crate::connection::{Api, Versions, text};

/// The last version that names topics. Later ones have their ids (KIP-516).
const LAST_VERSION_WITH_NAMES: i16 = 12;

/// A topic's name and id. A request has one or the other, by its version.
pub(super) type Topic = (Arc<str>, Uuid);

/// What is asked of one partition.
pub(super) type Entry = (Topic, FetchPartition);

pub(super) fn versions_for(entries: &[Entry]) -> Versions {
    let has_ids = entries.iter().all(|((_, id), _)| !id.is_nil());
    if has_ids {
        FetchRequest::SPOKEN
    } else {
        *FetchRequest::SPOKEN.start()..=LAST_VERSION_WITH_NAMES
    }
}

/// A request outside any session, which the broker answers at once. It serves the entries in their order, until
/// the response has `max_bytes`.
pub(super) fn immediate(
    settings: &FetchSettings,
    entries: &[Entry],
    max_bytes: usize,
) -> FetchRequest {
    let topics = entries.chunk_by(|one, next| one.0 == next.0).map(|entries| {
        let (name, id) = &entries[0].0;
        let partitions = entries.iter().map(|(_, partition)| partition.clone()).collect();
        FetchTopic::default().with_topic(text(name)).with_topic_id(*id).with_partitions(partitions)
    });
    FetchRequest::default()
        .with_max_bytes(max_bytes.try_into().unwrap_or(i32::MAX))
        .with_isolation_level(settings.isolation as i8)
        .with_rack_id(text(&settings.rack))
        .with_topics(topics.collect())
}

fn millis(duration: Duration) -> i32 {
    duration.as_millis().try_into().unwrap_or(i32::MAX)
}

/// The client's side of a session with one broker.
#[derive(Default)]
pub(super) struct Session {
    /// 0 while there is no session.
    id: i32,
    /// The number of the next request. 0 lists all partitions, and makes the broker replace the session.
    epoch: i32,
    /// What the broker remembers of each partition.
    remembered: BTreeMap<(Topic, i32), FetchPartition>,
}

impl Session {
    /// The session's next request, which waits for new records in any of the entries.
    pub fn next_request(
        &mut self,
        settings: &FetchSettings,
        entries: Vec<Entry>,
        max_bytes: usize,
    ) -> FetchRequest {
        let mut before = std::mem::take(&mut self.remembered);
        let mut changed = Vec::new();
        for (topic, partition) in entries {
            let key = (topic, partition.partition);
            if before.remove(&key).is_none_or(|remembered| remembered != partition) {
                changed.push((key.0.clone(), partition.clone()));
            }
            self.remembered.insert(key, partition);
        }
        changed.sort_by(|one, other| one.0.cmp(&other.0));
        let forgotten = Vec::from_iter(before.into_keys());
        let forgotten = forgotten.chunk_by(|one, next| one.0 == next.0).map(|keys| {
            let ((name, id), numbers) = (&keys[0].0, keys.iter().map(|key| key.1).collect());
            ForgottenTopic::default()
                .with_topic(text(name))
                .with_topic_id(*id)
                .with_partitions(numbers)
        });
        immediate(settings, &changed, max_bytes)
            .with_max_wait_ms(millis(settings.max_wait))
            .with_min_bytes(settings.min_bytes)
            .with_session_id(self.id)
            .with_session_epoch(self.epoch)
            .with_forgotten_topics_data(forgotten.collect())
    }

    /// Notes the response to the latest request, or that there was none.
    pub fn note(&mut self, response: Option<&FetchResponse>) {
        match response {
            Some(response) if response.error_code == 0 && response.session_id != 0 => {
                self.id = response.session_id;
                self.epoch = self.epoch.checked_add(1).unwrap_or(1);
            }
            _ => (self.epoch, self.remembered) = (0, BTreeMap::new()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The session's epoch, and the partitions that its next request lists and forgets.
    fn ask(session: &mut Session, offsets: &[(i32, i64)]) -> (i32, Vec<i32>, Vec<i32>) {
        let entry = |&(partition, offset): &(i32, i64)| {
            let partition =
                FetchPartition::default().with_partition(partition).with_fetch_offset(offset);
            (("t".into(), Uuid::nil()), partition)
        };
        let request =
            session.next_request(&FetchSettings::new(1), offsets.iter().map(entry).collect(), 1);
        let listed = request.topics.iter().flat_map(|it| &it.partitions).map(|it| it.partition);
        let forgotten = request.forgotten_topics_data.iter().flat_map(|it| it.partitions.clone());
        (request.session_epoch, listed.collect(), forgotten.collect())
    }

    #[test]
    fn a_session_sends_only_changes_and_starts_again_after_any_doubt() {
        let (mut session, granted) =
            (Session::default(), FetchResponse::default().with_session_id(9));
        assert_eq!(ask(&mut session, &[(0, 5), (1, 5), (2, 5)]), (0, vec![0, 1, 2], vec![]));
        session.note(Some(&granted));
        assert_eq!(ask(&mut session, &[(0, 5), (1, 6), (3, 5)]), (1, vec![1, 3], vec![2]));
        for doubt in
            [None, Some(granted.clone().with_error_code(70)), Some(FetchResponse::default())]
        {
            session.note(doubt.as_ref());
            assert_eq!(ask(&mut session, &[(0, 5), (1, 6)]), (0, vec![0, 1], vec![]));
        }
    }
}
