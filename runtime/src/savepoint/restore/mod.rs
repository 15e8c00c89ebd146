//! Restores a savepoint. Planning reads and checks everything, and changes nothing. Only then does `execute`
//! replace the application's internal topics and offsets.
//!
//! - `counts` decides each topic's partition count, and `routes` each record's partition.
//! - `census` counts the records in a dry run.
//! - `inputs` checks that the user's topics can be read from the saved offsets.
//! - `commits` makes the offsets to commit. Where tasks are split or merged, `merge` gives them their times, and
//!   `floors` keeps each key's old time.

mod census;
mod commits;
mod counts;
mod execute;
mod floors;
#[cfg(feature = "harness")]
pub(crate) mod fuzz;
mod inputs;
mod merge;
mod options;
mod routes;

use std::collections::BTreeMap;

use millbeck_core::{Error, ErrorKind, TopicPartition, check_name};
use serde::Serialize;

use self::census::Census;
use self::commits::Commits;
use self::counts::Counts;
pub use self::options::Restore;
use self::routes::Routes;
use super::client::Client;
use super::manifest::Role;
use super::parts::LoadedPart;
use super::{Progress, Savepoint, UnsavedStore};
use crate::admin::Spared;
use crate::clients::retry::persist;
use crate::config::Config;

/// What a restore would do. [`Savepoint::plan_restore`] makes one, and [`execute`](Self::execute) carries it out.
#[derive(Serialize)]
pub struct RestorePlan {
    /// The new offsets of the user's topics.
    pub offsets: Vec<OffsetMove>,
    /// The internal topics that would be created and filled.
    pub create: Vec<RestoredTopic>,
    /// The application's present internal topics, which would be deleted first.
    pub delete: Vec<String>,
    /// The stores that the savepoint does not have.
    pub unsaved: Vec<UnsavedStore>,
    #[serde(skip)]
    work: execute::Work,
}

millbeck_core::debug_by_name!(RestorePlan);

/// An input partition's offset before and after a restore. With no offset, `auto.offset.reset` decides where its
/// task starts.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OffsetMove {
    /// The topic's name.
    pub topic: String,
    /// The partition's number.
    pub partition: u32,
    /// The offset that is committed now.
    pub from: Option<i64>,
    /// The offset that would be.
    pub to: Option<i64>,
}

/// An internal topic that a restore creates.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RestoredTopic {
    /// The topic's name.
    pub topic: String,
    /// Its partition count in the savepoint.
    pub saved_partitions: u32,
    /// Its partition count after the restore.
    pub partitions: u32,
    /// The number of records that it is filled with.
    pub records: u64,
}

impl Savepoint {
    /// Works out how to restore this savepoint as the application that `config` names, which can be another than it
    /// was taken from. This reads the whole savepoint, and changes nothing. `progress` counts files.
    ///
    /// # Errors
    /// If the savepoint is damaged, the application is running, the input no longer has the records from the saved
    /// offsets on, or the cluster is unreachable. Also if the state cannot be moved exactly to the partition count
    /// of `options`; the error then names the store, the memo or the record.
    pub async fn plan_restore(
        &self,
        config: &Config,
        options: Restore,
        progress: Progress<'_>,
    ) -> Result<RestorePlan, Error> {
        let (client, manifest) = (Client::new(config)?, &*self.manifest);
        let config = &*client.config;
        let names =
            Vec::from_iter(manifest.topics.iter().map(|it| manifest.name_for(client.id(), it)));
        let too_long =
            |mistake| Error::new(ErrorKind::Config, mistake).advise("Shorten application.id");
        names.iter().try_for_each(|name| check_name("topic name", name)).map_err(too_long)?;
        persist(config, || client.operator.check_stopped()).await?;

        let found = inputs::describe(&client, manifest).await?;
        let counts = Counts::new(manifest, &found, &options)?;
        let routes = Routes::new(manifest, &counts, &options, config)?;
        let census = self.take_census(&counts, &routes, config, progress).await?;
        let is_clone = client.id() != manifest.application_id;
        let commits = Commits::new(manifest, (&counts, &routes, &census), &options, is_clone)?;
        let records = census.records;
        persist(config, || inputs::check(&client, manifest, &counts, &routes, &commits)).await?;

        let committed = persist(config, || client.cluster.offsets_of(client.id())).await?;
        let delete = persist(config, || to_delete(&client, self, &committed)).await?;
        let mut moves =
            BTreeMap::from_iter(committed.iter().map(|(at, &it)| (at.clone(), (Some(it), None))));
        moves.retain(|at, _| !delete.iter().any(|topic| **topic == *at.topic));
        let mut create = Vec::new();
        for (index, (topic, name)) in manifest.topics.iter().zip(&names).enumerate() {
            let (saved_partitions, partitions) = (topic.partitions, counts.of_topic(index));
            if topic.has_records() {
                let records = records[index].iter().sum::<i64>() as u64;
                create.push(RestoredTopic {
                    topic: name.clone(),
                    saved_partitions,
                    partitions,
                    records,
                });
            }
            for partition in (0..partitions).filter(|_| topic.role == Role::Input) {
                let entry = moves.entry(TopicPartition::new(&**name, partition)).or_default();
                entry.1 = commits.position(index, partition).map(|it| it.offset);
            }
        }
        let describe = |(at, (from, to)): (TopicPartition, _)| OffsetMove {
            topic: at.topic.to_string(),
            partition: at.partition,
            from,
            to,
        };
        let work = execute::Work {
            savepoint: self.clone(),
            client,
            names,
            counts,
            routes,
            records,
            commits,
            delete: delete.clone(),
        };
        let offsets = moves.into_iter().map(describe).collect();
        Ok(RestorePlan { offsets, create, delete, unsaved: manifest.unsaved(), work })
    }

    /// Reads every record, as a dry run of the writing.
    async fn take_census(
        &self,
        counts: &Counts,
        routes: &Routes,
        config: &Config,
        progress: Progress<'_>,
    ) -> Result<Census, Error> {
        let (manifest, parts) = (&*self.manifest, self.manifest.parts.len());
        let mut census = Census::new(manifest, counts);
        for number in 0..parts {
            for record in LoadedPart::load(self, number).await?.records() {
                let (origin, record) = record?;
                census.add((manifest, routes, config), origin, &record)?;
            }
            progress(number + 1, parts);
        }
        Ok(census)
    }
}

/// The topics that hold the application's present state, and any others that have the names which the savepoint's need.
async fn to_delete(
    client: &Client,
    savepoint: &Savepoint,
    committed: &BTreeMap<TopicPartition, i64>,
) -> Result<Vec<String>, Error> {
    let (manifest, mut present) =
        (&savepoint.manifest, client.operator.owned(committed).await?.internal);
    let saved = manifest.topics.iter().filter(|it| it.has_records());
    for name in client
        .describe(saved.map(|it| manifest.name_for(client.id(), it)).collect())
        .await?
        .into_keys()
    {
        if let Some(Some(Spared::Anothers | Spared::Input | Spared::LongerId)) =
            present.insert(name.clone(), None)
        {
            let message =
                format!("the savepoint needs a topic that is not one of {:?}", client.id());
            return Err(Error::new(ErrorKind::Topic, message)
                .on_topic(&name)
                .advise("Restore it under another application.id"));
        }
    }
    Ok(present.into_iter().filter(|(_, spared)| spared.is_none()).map(|(name, _)| name).collect())
}
