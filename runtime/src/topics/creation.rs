//! Creates internal topics. They tolerate as many broker failures as the application's inputs do, and get
//! as many of their intended settings as the cluster's policy allows.

use std::collections::BTreeSet;

use millbeck_core::ErrorKind;

use super::Topics;
use crate::cluster::{Cluster, Result, TopicSpec, is_transient};
use crate::config::{Config, control_topic};

const MIN_IN_SYNC: &str = "min.insync.replicas";
const COMPACTION_LAG: &str = "min.compaction.lag.ms";

/// The settings to drop, cumulatively and in this order, while the cluster refuses to create a topic.
/// Managed clusters allow only some settings, or only some values:
///
/// - <https://docs.aws.amazon.com/msk/latest/developerguide/serverless-config.html>
/// - <https://docs.aws.amazon.com/msk/latest/developerguide/msk-configuration-express-read-write.html>
///
/// Dropping `message.timestamp.type` is safe, because its actual value is checked at every start.
const DISPENSABLE: [&[&str]; 4] = [
    &["segment.bytes", "segment.ms"],
    &[COMPACTION_LAG],
    &["message.timestamp.type"],
    &[MIN_IN_SYNC],
];

impl Topics {
    /// Gives `specs` the inputs' `min.insync.replicas`, and returns the inputs' replication factor. The user's
    /// `replication.factor` and `topic.min.insync.replicas` take precedence.
    pub async fn replicate_like_inputs(
        &self,
        cluster: &dyn Cluster,
        config: &Config,
        specs: &mut [TopicSpec],
    ) -> Result<u32> {
        let inputs = self.plan.inputs.iter().flatten().filter(|input| !input.repartition);
        let inputs = BTreeSet::from_iter(inputs.map(|input| input.name.clone()));
        let replicas = inputs.iter().filter_map(|name| self.info(name)).map(|info| info.replicas);
        let replicas = replicas.max().unwrap_or(1);
        if replicas > 1 {
            // The application may be allowed to read an input but not to describe its settings.
            let settings = match cluster.topic_configs(Vec::from_iter(inputs)).await {
                Err(error) if is_transient(&error) => return Err(error),
                settings => settings.unwrap_or_default(),
            };
            let in_sync = settings.values().filter_map(|it| it.get(MIN_IN_SYNC)?.parse().ok());
            let most = u32::try_from(config.replication_factor).unwrap_or(replicas);
            if let Some(in_sync) = in_sync.max().min(Some(most)).filter(|&count| count > 1) {
                for spec in specs {
                    spec.config.entry(MIN_IN_SYNC.into()).or_insert_with(|| in_sync.to_string());
                }
            }
        }
        Ok(replicas)
    }

    /// Creates the topics, with replication settings derived from the inputs.
    pub(super) async fn create(
        &self,
        cluster: &dyn Cluster,
        config: &Config,
        mut specs: Vec<TopicSpec>,
    ) -> Result<()> {
        let replicas = self.replicate_like_inputs(cluster, config, &mut specs).await?;
        let (control, mut steps) = (control_topic(config), DISPENSABLE.iter());
        loop {
            // A retry skips the topics that an earlier attempt has created.
            let refusal = match cluster.create_topics(specs.clone(), replicas).await {
                Err(error) if error.kind() == ErrorKind::Config => error,
                outcome => return outcome,
            };
            // Never drop a versioned store's compaction lag, which protects its history, or a
            // `min.insync.replicas` that the user has set.
            let is_needed = |spec: &TopicSpec, key: &str| match key {
                COMPACTION_LAG => spec.name != control,
                MIN_IN_SYNC => config.topic_config.contains_key(key),
                _ => false,
            };
            let mut leave_out = |keys: &[&str]| {
                let count =
                    |specs: &[TopicSpec]| specs.iter().map(|it| it.config.len()).sum::<usize>();
                let before = count(&specs);
                for (spec, key) in
                    (0..specs.len()).flat_map(|spec| keys.iter().map(move |&key| (spec, key)))
                {
                    if !is_needed(&specs[spec], key) {
                        specs[spec].config.remove(key);
                    }
                }
                count(&specs) < before
            };
            let Some(keys) = steps.find(|keys| leave_out(keys)) else {
                let Some(spec) = specs.iter().find(|it| Some(&*it.name) == refusal.topic()) else {
                    return Err(refusal);
                };
                let needed =
                    Vec::from_iter(spec.config.iter().map(|(key, value)| format!("{key}={value}")));
                return Err(refusal.advise(format!("The topic needs {}", needed.join(", "))));
            };
            tracing::warn!("trying again with the cluster's own {}: {refusal}", keys.join(" and "));
        }
    }
}
