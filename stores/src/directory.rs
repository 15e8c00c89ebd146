use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use millbeck_core::{Error, ErrorKind, TaskId};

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
            Ok(()) => Ok(Self { path, _lock: lock }),
            Err(TryLockError::Error(cause)) => Err(unusable(cause)),
            Err(TryLockError::WouldBlock) => {
                let message = format!("the state directory {path:?} is locked by another instance");
                Err(Error::new(ErrorKind::Storage, message)
                    .advise("Give each instance its own state.dir"))
            }
        }
    }

    /// Where a task's file belongs.
    pub fn task_file(&self, task: TaskId) -> PathBuf {
        self.path.join(format!("{task}.redb"))
    }
}
