//! Keeps savepoints in object storage, through the crate `object_store`.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use async_trait::async_trait;
use object_store::aws::AmazonS3Builder;
use object_store::path::{Path, PathPart};
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::time::timeout;

use super::signing::OpenSsl;
use super::{Folder, check_size};

/// The limit for one call with its retries. The stores of `object_store` give up sooner by default.
const CALL_TIMEOUT: Duration = Duration::from_secs(300);

pub(super) struct Objects {
    pub store: Arc<dyn ObjectStore>,
    pub prefix: Path,
}

impl Objects {
    pub fn s3(bucket: &str, prefix: &str) -> Result<Self> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        // The name becomes a part of a host's name or of a path.
        ensure!(!bucket.is_empty() && bucket.chars().all(is_allowed), "no bucket has such a name");
        let builder = AmazonS3Builder::from_env().with_bucket_name(bucket);
        let store = builder.with_crypto_provider(Arc::new(OpenSsl)).build()?;
        Ok(Self { store: Arc::new(store), prefix: Path::parse(prefix)? })
    }

    fn path(&self, name: &str) -> Result<Path> {
        Ok(self.prefix.parts().chain([PathPart::parse(name)?]).collect())
    }
}

async fn in_time<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(CALL_TIMEOUT, call).await.context("the store does not answer")?
}

#[async_trait]
impl Folder for Objects {
    fn child(&self, name: &str) -> Result<Arc<dyn Folder>> {
        Ok(Arc::new(Self { store: self.store.clone(), prefix: self.path(name)? }))
    }

    async fn children(&self) -> Result<Vec<String>> {
        let listed =
            in_time(async { Ok(self.store.list_with_delimiter(Some(&self.prefix)).await?) });
        let folders = listed.await?.common_prefixes;
        Ok(folders.iter().filter_map(|it| it.filename().map(str::to_owned)).collect())
    }

    async fn put(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        in_time(async { Ok(self.store.put(&self.path(name)?, bytes.into()).await.map(drop)?) })
            .await
    }

    async fn get(&self, name: &str, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        in_time(async {
            let object = match self.store.get(&self.path(name)?).await {
                Err(object_store::Error::NotFound { .. }) => return Ok(None),
                object => object?,
            };
            check_size(object.meta.size, max_bytes)?;
            Ok(Some(object.bytes().await?.into()))
        })
        .await
    }
}
