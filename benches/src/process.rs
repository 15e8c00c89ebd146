//! A side's process, as seen from outside. Linux only.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// `/proc` counts CPU time in hundredths of a second, whatever the kernel's own tick.
const MICROS_PER_TICK: f64 = 10_000.0;
pub const PATIENCE: Duration = Duration::from_secs(1200);
const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);

/// The CPU time of the process or the thread that has this folder in `/proc`.
pub fn cpu_micros_of(folder: &Path) -> Result<f64> {
    let stat = std::fs::read_to_string(folder.join("stat"))?;
    let (_, after_name) = stat.rsplit_once(')').context("unknown /proc format")?;
    let user_and_system = after_name.split_whitespace().skip(11).take(2);
    Ok(user_and_system.map(str::parse::<f64>).sum::<Result<f64, _>>()? * MICROS_PER_TICK)
}

/// A child that is killed when this is dropped.
pub struct Process {
    child: Child,
    lines: mpsc::Receiver<String>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let mut child = command.stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(child.stdout.take().context("no pipe")?);
        let (sender, lines) = mpsc::sync_channel(16);
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Ok(Self { child, lines })
    }

    /// What follows `word` on the next line.
    pub fn await_line(&self, word: &str) -> Result<String> {
        self.await_line_while(word, || ())
    }

    /// The same, with a call to `sample` now and then.
    pub fn await_line_while(&self, word: &str, mut sample: impl FnMut()) -> Result<String> {
        let deadline = Instant::now() + PATIENCE;
        let line = loop {
            match self.lines.recv_timeout(SAMPLE_INTERVAL) {
                Err(mpsc::RecvTimeoutError::Timeout) if Instant::now() < deadline => sample(),
                line => break line.with_context(|| format!("the side never said {word:?}"))?,
            }
        };
        ensure!(line.starts_with(word), "the side said {line:?} instead of {word:?}");
        Ok(line[word.len()..].trim().to_owned())
    }

    /// As `await_line`, past the lines that are waiting.
    pub fn await_fresh_line(&self, word: &str) -> Result<String> {
        while self.lines.recv_timeout(Duration::from_millis(10)).is_ok() {}
        self.await_line(word)
    }

    pub fn signal(&self, signal: &str) -> Result<()> {
        let kill = format!("kill -{signal} {}", self.child.id());
        ensure!(Command::new("bash").args(["-c", &kill]).status()?.success(), "{kill} failed");
        Ok(())
    }

    /// Sends a signal, and waits until the process has ended.
    pub fn end(&mut self, signal: &str) -> Result<()> {
        self.signal(signal)?;
        let deadline = Instant::now() + PATIENCE;
        while !self.has_ended()? {
            ensure!(Instant::now() < deadline, "the side did not end");
            let _ = self.lines.try_recv();
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    pub fn has_ended(&mut self) -> Result<bool> {
        Ok(self.child.try_wait()?.is_some())
    }

    pub fn cpu_micros(&self) -> Result<f64> {
        cpu_micros_of(Path::new(&format!("/proc/{}", self.child.id())))
    }

    /// The folders in `/proc` of the threads in which a JVM compiles. Any other process has none.
    pub fn compiler_threads(&self) -> Result<Vec<PathBuf>> {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.child.id()))?;
        let compiles = |thread: &PathBuf| {
            let name = std::fs::read_to_string(thread.join("comm")).unwrap_or_default();
            name.starts_with("C1 Compiler") || name.starts_with("C2 Compiler")
        };
        Ok(threads.flatten().map(|thread| thread.path()).filter(compiles).collect())
    }

    pub fn peak_rss_mb(&self) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let peak = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:"))
            .context("unknown /proc format")?;
        Ok(peak.trim().trim_end_matches(" kB").parse::<f64>()? / 1024.0)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
