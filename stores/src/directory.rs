use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use millbeck_core::{Error, ErrorKind, TaskId};

use crate::mark::{FORMAT_VERSION, OtherFormat};

/// An application's folder under `state.dir`, locked for as long as this value lives.
pub struct StateDirectory {
    path: PathBuf,
    _lock: File,
}

impl StateDirectory {
    /// Creates and locks the folder. The system releases the lock if the process dies.
    pub fn lock(state_dir: &Path, application_id: &str) -> Result<Self, Error> {
        // A folder of our own, so that Java's files for the same application can stay beside it.
        let path = state_dir.join(application_id).join("millbeck");
        let unusable = |cause: std::io::Error| {
            Error::new(ErrorKind::Storage, format!("cannot write to the state directory {path:?}"))
                .caused_by(cause)
                .advise("Set state.dir to a directory that this process may write to")
        };
        // A newer version may keep files that would look damaged to this one.
        let format = path.join("format");
        let found =
            fs::read_to_string(&format).ok().and_then(|text| text.trim().parse::<u32>().ok());
        if let Some(other) = found.filter(|&other| other != FORMAT_VERSION) {
            let message =
                format!("cannot use the state directory {path:?}: {}", OtherFormat(other));
            return Err(Error::new(ErrorKind::Storage, message).advise(OtherFormat::ADVICE));
        }
        let mut folders = fs::DirBuilder::new();
        // The default state.dir is in the system's temporary directory, which everyone can read.
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut folders, 0o700);
        fs::create_dir_all(state_dir)
            .and_then(|()| folders.recursive(true).create(&path))
            .map_err(unusable)?;
        // An old lock file can be writable in a folder that is not.
        tempfile::tempfile_in(&path).map_err(unusable)?;
        let lock = File::create(path.join("lock")).map_err(unusable)?;
        match lock.try_lock() {
            Ok(()) => {
                if found.is_none() {
                    fs::write(format, format!("{FORMAT_VERSION}\n")).map_err(unusable)?;
                }
                Ok(Self { path, _lock: lock })
            }
            Err(TryLockError::Error(cause)) => Err(unusable(cause)),
            Err(TryLockError::WouldBlock) => {
                let message = format!("the state directory {path:?} is locked by another instance");
                Err(Error::new(ErrorKind::Storage, message)
                    .advise("Give each instance its own state.dir"))
            }
        }
    }

    /// Where a task's file belongs, or with `None` that of the global stores.
    pub fn file(&self, task: Option<TaskId>) -> PathBuf {
        self.path.join(format!("{}.redb", owner(task)))
    }

    /// A store's name has only the characters of a topic's, so it stays within this one folder's name.
    pub(crate) fn backend_folder(&self, task: Option<TaskId>, store: &str) -> PathBuf {
        self.path.join(format!("{}-{store}.backend", owner(task)))
    }
}

fn owner(task: Option<TaskId>) -> String {
    task.map_or("global".into(), |task| task.to_string())
}
