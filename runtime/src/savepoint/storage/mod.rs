//! Where savepoints are kept. A `Location` is a folder, in a `directory` or among `objects`.

mod directory;
#[cfg(feature = "object-store")]
mod objects;
#[cfg(feature = "object-store")]
mod signing;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use millbeck_core::{Error, ErrorKind};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use self::directory::Directory;
use crate::config::Config;

/// The bytes of a folder's name that are escaped in a URL.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// One folder of some storage. Every call ends within a timeout, unless a disk hangs.
#[async_trait]
trait Folder: Send + Sync {
    /// The folder of this name inside this one. It comes into being with its first file.
    fn child(&self, name: &str) -> anyhow::Result<Arc<dyn Folder>>;

    /// The names of the folders inside this one.
    async fn children(&self) -> anyhow::Result<Vec<String>>;

    /// Writes a file durably. It appears whole or not at all.
    async fn put(&self, name: &str, bytes: Vec<u8>) -> anyhow::Result<()>;

    /// Reads a file, if there is one. Fails if it has more than `max_bytes`.
    async fn get(&self, name: &str, max_bytes: u64) -> anyhow::Result<Option<Vec<u8>>>;
}

/// A folder that is a savepoint, or has savepoints in it. `Display` gives a text that [`parse`](Self::parse) takes.
#[derive(Clone)]
pub struct Location {
    folder: Arc<dyn Folder>,
    shown: String,
    is_url: bool,
}

impl Location {
    /// The folder that a path or a URL names: `file:///PATH`, or with the feature `object-store`,
    /// `s3://BUCKET/PREFIX`. Only in a URL does `%` begin an escape. S3's region, endpoint and credentials come
    /// from the usual `AWS_` variables.
    ///
    /// # Errors
    /// If the text is empty, or is a URL of another kind.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let refused = |why: &str| {
            Error::new(ErrorKind::Config, format!("that is no place for savepoints: {why}"))
                .advise("Give a path, file:///PATH or s3://BUCKET/PREFIX")
        };
        let is_scheme = |it: &str| !it.is_empty() && it.chars().all(|c| c.is_ascii_alphanumeric());
        let Some((scheme, rest)) = text.split_once("://").filter(|it| is_scheme(it.0)) else {
            return if text.is_empty() {
                Err(refused("it is empty"))
            } else {
                Ok(Self::directory(text))
            };
        };
        let (host, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let path =
            percent_decode_str(path).decode_utf8().map_err(|_| refused("it is not UTF-8"))?;
        let folder: Arc<dyn Folder> = match (scheme, host) {
            ("file", "" | "localhost") if !path.is_empty() => Arc::new(Directory((*path).into())),
            ("file", _) => return Err(refused("a file URL needs a path, after three slashes")),
            #[cfg(feature = "object-store")]
            ("s3", bucket) => Arc::new(
                objects::Objects::s3(bucket, &path).map_err(|it| refused(&it.to_string()))?,
            ),
            #[cfg(not(feature = "object-store"))]
            ("s3", _) => return Err(refused("S3 needs the cargo feature `object-store`")),
            _ => return Err(refused(&format!("the scheme {scheme:?} is unknown"))),
        };
        Ok(Self { folder, shown: text.into(), is_url: true })
    }

    /// A directory of this machine. It is created when it is first written to.
    pub fn directory(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self { shown: path.display().to_string(), folder: Arc::new(Directory(path)), is_url: false }
    }

    /// The objects under `prefix` in any store of the crate `object_store`. `Display` then only describes the place.
    #[cfg(feature = "object-store")]
    pub fn in_store(
        store: Arc<dyn object_store::ObjectStore>,
        prefix: object_store::path::Path,
    ) -> Self {
        let shown = format!("{store}/{prefix}");
        Self { folder: Arc::new(objects::Objects { store, prefix }), shown, is_url: false }
    }

    /// A folder in this one for a new savepoint. Its name is unique, so nothing is ever overwritten.
    pub(super) fn fresh_child(&self, config: &Config) -> Result<Self, Error> {
        let (now, random) =
            (config.environment.now(), config.environment.fresh_uuid().as_fields().0);
        self.child(&format!("{}-{}-{random:08x}", config.application_id(), now.as_millis()))
    }

    fn child(&self, name: &str) -> Result<Self, Error> {
        let folder = self.folder.child(name).map_err(self.failed("name", name))?;
        let name =
            if self.is_url { utf8_percent_encode(name, ESCAPED).to_string() } else { name.into() };
        let slash = if self.shown.ends_with('/') { "" } else { "/" };
        Ok(Self { folder, shown: format!("{}{slash}{name}", self.shown), is_url: self.is_url })
    }

    pub(super) async fn folders(&self) -> Result<Vec<Self>, Error> {
        let mut names = self.folder.children().await.map_err(self.failed("list", "the folders"))?;
        names.sort();
        names.iter().map(|name| self.child(name)).collect()
    }

    pub(super) async fn put(&self, name: &str, bytes: Vec<u8>) -> Result<(), Error> {
        self.folder.put(name, bytes).await.map_err(self.failed("write", name))
    }

    pub(super) async fn get(&self, name: &str, max_bytes: u64) -> Result<Option<Vec<u8>>, Error> {
        self.folder.get(name, max_bytes).await.map_err(self.failed("read", name))
    }

    fn failed(&self, verb: &str, what: &str) -> impl FnOnce(anyhow::Error) -> Error + use<> {
        let message = format!("cannot {verb} {what} in {self}");
        |cause| Error::new(ErrorKind::Storage, message).caused_by(cause)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shown)
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Location").field(&self.shown).finish()
    }
}

fn check_size(bytes: u64, max_bytes: u64) -> anyhow::Result<()> {
    anyhow::ensure!(bytes <= max_bytes, "it is damaged: {bytes} bytes are too many");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn odd_names_stay_text_in_a_path_and_in_a_url() {
        let root = tempfile::tempdir().unwrap();
        let (odd, escaped) = ("a b%20#?ü", "a%20b%2520%23%3F%C3%BC");
        let path = Location::parse(&format!("{}/{odd}", root.path().display())).unwrap();
        path.child(odd).unwrap().put("file", vec![7]).await.unwrap();
        assert!(root.path().join(odd).join(odd).join("file").exists());

        let url = Location::parse(&format!("file://{}/{escaped}/", root.path().display())).unwrap();
        for parent in [path, url] {
            let shown = parent.folders().await.unwrap()[0].to_string();
            let again = Location::parse(&shown).unwrap();
            assert_eq!(again.get("file", 1).await.unwrap(), Some(vec![7]), "{shown}");
            assert!(again.get("file", 0).await.is_err());
        }
        for wrong in ["", "file://", "file://backups/orders", "ftp://host/path", "s3://"] {
            assert_eq!(Location::parse(wrong).unwrap_err().kind(), ErrorKind::Config, "{wrong}");
        }
    }
}
