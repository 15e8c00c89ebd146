//! Child processes that a test starts, signals and always ends.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};

use crate::bed::eventually;

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// `cargo test` builds the examples beside the tests, unless it is told to build one test only.
pub fn example(name: &str) -> PathBuf {
    let path =
        std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples").join(name);
    assert!(path.exists(), "{path:?} is not built: run scripts/test");
    path
}

pub fn java(main_class: &str) -> Command {
    let classpath =
        Command::new(repository().join("scripts/kafka/classpath")).output().unwrap().stdout;
    let mut command = Command::new("java");
    command.args([
        "-cp",
        String::from_utf8(classpath).unwrap().trim(),
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=error",
        main_class,
    ]);
    command
}

pub struct Process {
    pub child: Child,
    /// The signal that ends it when this is dropped.
    last_signal: &'static str,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self { child: command.spawn().unwrap(), last_signal: "KILL" }
    }

    /// For a script, which must be left to end what it has started.
    pub fn ending_gently(mut self) -> Self {
        self.last_signal = "TERM";
        self
    }

    pub fn signal(&self, name: &str) {
        let sent = Command::new("bash")
            .args(["-c", &format!("kill -{name} {}", self.child.id())])
            .status();
        assert!(sent.unwrap().success());
    }

    pub async fn ended(&mut self) -> ExitStatus {
        eventually(async || self.child.try_wait().unwrap()).await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            self.signal(self.last_signal);
            let _ = self.child.wait();
        }
    }
}
