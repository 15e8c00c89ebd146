//! Works out which topics belong to an application. The name alone cannot tell: `orders-v2-sums-changelog`
//! may belong to `orders` or to `orders-v2`.
//!
//! The main evidence is the *reports* in an application's control topic, where each instance describes its
//! topology.

use std::collections::{BTreeMap, BTreeSet};

use millbeck_core::TopicPartition;
use serde::Serialize;

use super::Operator;
use crate::cluster::{Cluster, Result};
use crate::config::{control_topic, control_topic_of};
use crate::group::read_reports;
use crate::topics::adoption::{CHANGELOG, is_anothers, looks_internal};

/// Why a topic that is named like one of the application's is not deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Spared {
    /// Another application has reported it as its own.
    Anothers,
    /// The application reads it as an input.
    Input,
    /// The application's last reported topology does not use the topic.
    Unused,
    /// The name also fits another application on the cluster, whose id is longer.
    LongerId,
    /// No instance has reported a topology, so only the user can tell who owns the topic.
    Unreported,
    /// The user has listed the topics to delete, and this is not one of them.
    Unlisted,
}

#[derive(Default)]
pub(crate) struct OwnedTopics {
    /// Each topic that is named like an internal one, with the reason to spare it, or `None` if it is the
    /// application's.
    pub internal: BTreeMap<String, Option<Spared>>,
    /// The user's topics that the application reads.
    pub inputs: BTreeSet<String>,
    pub control: Option<String>,
}

impl Operator {
    /// The internal topics and the inputs that an application's instances last reported.
    async fn reported(&self, id: &str) -> Result<Option<[BTreeSet<String>; 2]>> {
        let reports = read_reports(&*self.cluster, &self.config, id).await?;
        let reports = reports.into_values().collect::<Result<Vec<_>>>()?;
        let outlines = || reports.iter().map(|report| &report.topology);
        let internal = outlines().flat_map(|it| it.internal_topics(id)).collect();
        let inputs = outlines().flat_map(|it| it.named_inputs()).collect();
        Ok((!reports.is_empty()).then_some([internal, inputs]))
    }

    /// Sorts the cluster's topics into the application's internal topics, its inputs, and those to spare.
    /// `offsets` are the group's committed offsets.
    pub(crate) async fn owned(
        &self,
        offsets: &BTreeMap<TopicPartition, i64>,
    ) -> Result<OwnedTopics> {
        let (id, names) = (self.id(), BTreeSet::from_iter(self.cluster.topic_names().await?));
        let reported = self.reported(id).await?;
        let has_reported = reported.is_some();
        let [own, named_inputs] = reported.unwrap_or_default();
        let read = BTreeSet::from_iter(offsets.keys().map(|at| at.topic.to_string()));
        let alike = names.iter().filter(|name| own.contains(*name) || looks_internal(id, name));

        let stems = alike.clone().flat_map(|it| it.match_indices('-').map(|(at, _)| &it[..at]));
        let mut anothers = BTreeSet::new();
        for other in BTreeSet::from_iter(stems) {
            if other != id && names.contains(&control_topic_of(other)) {
                let [internal, _] = self.reported(other).await?.unwrap_or_default();
                anothers.extend(internal);
            }
        }
        let (mut found, mut groups) = (OwnedTopics::default(), BTreeMap::new());
        for name in alike {
            let spared = if anothers.contains(name) {
                Some(Spared::Anothers)
            } else if own.contains(name) {
                None
            } else if named_inputs.contains(name)
                || (read.contains(name) && name.ends_with(CHANGELOG))
            {
                Some(Spared::Input)
            } else if has_reported {
                Some(Spared::Unused)
            } else {
                let is_anothers = is_anothers(&*self.cluster, id, name, &mut groups).await?;
                Some(if is_anothers == Some(true) { Spared::LongerId } else { Spared::Unreported })
            };
            found.internal.insert(name.clone(), spared);
        }
        let is_input = |name: &String| {
            let is_internal = found.internal.get(name).is_some_and(|it| *it != Some(Spared::Input));
            names.contains(name) && (named_inputs.contains(name) || !is_internal)
        };
        found.inputs =
            read.iter().chain(&named_inputs).filter(|it| is_input(it)).cloned().collect();
        found.control = Some(control_topic(&self.config)).filter(|it| names.contains(it));
        Ok(found)
    }
}
