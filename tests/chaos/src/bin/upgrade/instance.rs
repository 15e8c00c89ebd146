//! One process of the application that is upgraded, `tests/bank/src/bin/upgraded.rs`.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};

/// The process is killed when this is dropped.
pub struct Instance {
    name: &'static str,
    process: Child,
    status_file: PathBuf,
}

/// What an instance last printed. All is zero before its first line.
#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    pub running_tasks: u64,
    pub standbys: u64,
    /// The changelog records that this process has read into its stores.
    pub replayed: u64,
    pub rebuilt_stores: u64,
}

impl Instance {
    /// The state directory and the log in `directory` are shared by all instances of one `name`.
    pub fn start(
        program: &Path,
        name: &'static str,
        settings: &[String],
        directory: &Path,
    ) -> Result<Self> {
        let path = |extension| directory.join(name).with_extension(extension);
        let status_file = path("status");
        let process = Command::new(program)
            .args(settings)
            .args([format!("client.id={name}"), format!("state.dir={}", path("state").display())])
            .stdin(Stdio::piped())
            .stdout(File::create(&status_file)?)
            .stderr(File::options().append(true).create(true).open(path("log"))?)
            .spawn()
            .with_context(|| format!("cannot start {}", program.display()))?;
        Ok(Self { name, process, status_file })
    }

    pub fn status(&self) -> Result<Status> {
        let printed = std::fs::read_to_string(&self.status_file)?;
        let last = printed.split_inclusive('\n').rfind(|line| line.ends_with('\n'));
        let numbers = last.unwrap_or_default().split_whitespace().map(str::parse);
        Ok(match numbers.collect::<Result<Vec<_>, _>>()?[..] {
            [running_tasks, standbys, replayed, rebuilt_stores] => {
                Status { running_tasks, standbys, replayed, rebuilt_stores }
            }
            _ => Status::default(),
        })
    }

    pub fn ask_to_close(&mut self) {
        self.process.stdin = None;
    }

    /// # Errors
    /// If the process has ended without being asked to, or has failed to close.
    pub fn has_closed(&mut self) -> Result<bool> {
        let Some(status) = self.process.try_wait()? else { return Ok(false) };
        let was_asked = self.process.stdin.is_none();
        ensure!(was_asked && status.success(), "the instance {} has ended: {status}", self.name);
        Ok(true)
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
