//! Savepoints: copies of an application's committed offsets, changelogs and unread repartition records, all as of
//! one moment. `docs/savepoints.md` is their manual, and `docs/formats.md` has their format.
//!
//! A savepoint is a folder. Its *parts* hold the records, and its *manifest*, which is written last, holds the
//! offsets and describes the topics and the parts.
//!
//! - `storage` reads and writes files, in a directory or in object storage.
//! - `manifest` and `parts` are the two kinds of file, and `contents` sums them up for users.
//! - `create` copies an application into a savepoint, and `seed` makes one from iterators.
//! - `restore` puts a savepoint onto the cluster, with the same partition counts or others.
//! - `client` is the connection to the cluster that those share.

mod client;
mod contents;
mod create;
mod manifest;
mod parts;
mod restore;
mod seed;
mod storage;

use millbeck_core::{Error, Timestamp};
#[cfg(feature = "object-store")]
pub use object_store;

pub use self::contents::{Contents, SavedInput, SavedTopic, UnsavedStore};
use self::manifest::Manifest;
#[cfg(feature = "harness")]
pub(crate) use self::restore::fuzz;
pub use self::restore::{OffsetMove, Restore, RestorePlan, RestoredTopic};
pub use self::seed::Seed;
pub use self::storage::Location;
pub use crate::admin::Progress;
use crate::config::Config;

/// A complete savepoint.
#[derive(Clone)]
pub struct Savepoint {
    location: Location,
    manifest: std::sync::Arc<Manifest>,
}

millbeck_core::debug_by_name!(Savepoint);

/// A folder that [`Savepoint::list`] has found.
#[derive(Debug)]
#[non_exhaustive]
pub struct Listed {
    /// Where the folder is.
    pub location: Location,
    /// The savepoint in it, or why it is unfinished or unreadable.
    pub savepoint: Result<Savepoint, Error>,
}

impl Savepoint {
    /// Copies the application that `config` names into a new folder under `parent`. The application may be
    /// running, if its guarantee is exactly-once. Its instances then write nothing for a moment near the end.
    ///
    /// `progress` counts offsets. A call that fails or is dropped leaves an unfinished folder, which can be
    /// deleted, and changes nothing of the application.
    ///
    /// # Errors
    /// If the application is unknown, has lost internal records, reads a topic that it writes, or is in the middle of a
    /// deployment or a restore. Also if the cluster or the storage fails.
    pub async fn create(
        config: &Config,
        parent: &Location,
        progress: Progress<'_>,
    ) -> Result<Self, Error> {
        create::create(&client::Client::new(config)?, parent, progress).await
    }

    /// Reads the manifest of the savepoint in this folder. [`inspect`](Self::inspect) reads the rest.
    ///
    /// # Errors
    /// If there is no finished savepoint there, or its manifest is damaged or of a later format.
    pub async fn open(location: &Location) -> Result<Self, Error> {
        Ok(Self { manifest: Manifest::read(location).await?.into(), location: location.clone() })
    }

    /// The folders under `parent`, in the order of their names. One application's are thus in the order of their
    /// creation.
    ///
    /// # Errors
    /// If `parent` cannot be listed.
    pub async fn list(parent: &Location) -> Result<Vec<Listed>, Error> {
        let mut listed = Vec::new();
        for location in parent.folders().await? {
            listed.push(Listed { savepoint: Self::open(&location).await, location });
        }
        Ok(listed)
    }

    /// The savepoint's folder.
    pub fn location(&self) -> &Location {
        &self.location
    }

    /// The id of the application that it was taken from.
    pub fn application_id(&self) -> &str {
        &self.manifest.application_id
    }

    /// The moment that it holds, by the clock of the machine that created it.
    pub fn created(&self) -> Timestamp {
        self.manifest.created
    }

    /// The size of its records' files.
    pub fn bytes(&self) -> u64 {
        self.manifest.parts.iter().fold(0, |sum, part| sum.saturating_add(part.bytes))
    }

    /// Writes the manifest, which makes the folder a savepoint.
    async fn finish(location: Location, manifest: Manifest) -> Result<Self, Error> {
        manifest.write(&location).await?;
        Ok(Self { location, manifest: manifest.into() })
    }
}
