//! Keeps savepoints in a directory. Like the state directory, what is created here is for its owner alone.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use tokio::task::spawn_blocking;

use super::{Folder, check_size};

pub(super) struct Directory(pub PathBuf);

#[async_trait]
impl Folder for Directory {
    fn child(&self, name: &str) -> Result<Arc<dyn Folder>> {
        Ok(Arc::new(Self(self.0.join(name))))
    }

    async fn children(&self) -> Result<Vec<String>> {
        let directory = self.0.clone();
        let list = move || {
            let mut names = Vec::new();
            for entry in fs::read_dir(directory)? {
                let entry = entry?;
                names
                    .extend(entry.file_name().into_string().ok().filter(|_| entry.path().is_dir()));
            }
            Ok(names)
        };
        spawn_blocking(list).await?
    }

    async fn put(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        let (directory, path) = (std::path::absolute(&self.0)?, self.0.join(name));
        let write = move || {
            create_durably(&directory)?;
            let mut file = tempfile::NamedTempFile::new_in(&directory)?;
            file.write_all(&bytes)?;
            file.as_file().sync_all()?;
            file.persist(path)?;
            Ok(sync(&directory)?)
        };
        spawn_blocking(write).await?
    }

    async fn get(&self, name: &str, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        let path = self.0.join(name);
        let read = move || {
            let file = match File::open(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                file => file?,
            };
            let size = file.metadata()?.len();
            check_size(size, max_bytes)?;
            let mut bytes = Vec::with_capacity(size as usize);
            file.take(size).read_to_end(&mut bytes)?;
            Ok(Some(bytes))
        };
        spawn_blocking(read).await?
    }
}

/// Creates a directory and its missing parents, so that they outlast a power cut.
fn create_durably(directory: &Path) -> io::Result<()> {
    let Some(parent) = directory.parent().filter(|_| !directory.is_dir()) else { return Ok(()) };
    create_durably(parent)?;
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(directory)?;
    sync(parent)
}

/// Makes a directory's entries durable. Only Unix needs that, or lets a directory be opened.
fn sync(directory: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(directory)?.sync_all() } else { Ok(()) }
}
