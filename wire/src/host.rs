//! What a client takes from outside: somewhere to run its tasks, and connections to brokers.

use std::io;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::BoxFuture;
use openssl::ssl::SslContext;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::lock;
use crate::settings::Address;
use crate::tls::Tls;

/// Certificates are read again after this long, so that a new connection uses those that were renewed.
const CERTIFICATE_CACHE_AGE: Duration = Duration::from_secs(60);

/// A connection's bytes.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Where a client runs. [`Thread`] is the real one, and a simulation has its own.
pub trait Host: Send + Sync {
    /// Runs `task` on a tokio runtime that has timers.
    fn spawn(&self, task: BoxFuture<'static, ()>);

    /// Opens a connection. Only a spawned task calls this.
    fn connect<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, Result<Box<dyn Stream>>>;
}

/// A thread with a tokio runtime of its own, which ends when this is dropped.
///
/// The application's runtime would not do. It need not have I/O enabled, a processor may block it, and
/// compressing one batch can take longer than its other tasks should wait.
pub struct Thread {
    runtime: Handle,
    tls: Option<Tls>,
    tls_context: Mutex<Option<(SslContext, Instant)>>,
    _running: oneshot::Sender<()>,
}

millbeck_core::debug_by_name!(Thread);

impl Thread {
    /// Starts the thread, which first calls `prepare`. Its connections use TLS if `tls` is given.
    ///
    /// # Errors
    /// If the system has no thread or no file descriptor to spare.
    pub fn start(
        name: String,
        tls: Option<Tls>,
        prepare: impl FnOnce() + Send + 'static,
    ) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().thread_name(&name).build()?;
        let (handle, (running, dropped)) = (runtime.handle().clone(), oneshot::channel());
        // The runtime is sent afterwards. If the thread cannot start, dropping it here could panic.
        let (hand_over, handed) = std::sync::mpsc::channel::<tokio::runtime::Runtime>();
        let started = std::thread::Builder::new().name(name).spawn(move || {
            let Ok(runtime) = handed.recv() else { return };
            prepare();
            let _ = runtime.block_on(dropped);
            runtime.shutdown_background();
        });
        if let Err(unsent) = hand_over.send(runtime) {
            unsent.0.shutdown_background();
        }
        started?;
        Ok(Self { runtime: handle, tls, tls_context: Mutex::default(), _running: running })
    }

    fn tls_context(&self, tls: &Tls) -> Result<SslContext> {
        let mut cached = lock(&self.tls_context);
        match &*cached {
            Some((context, read)) if read.elapsed() < CERTIFICATE_CACHE_AGE => Ok(context.clone()),
            _ => Ok(cached.insert((tls.context()?, Instant::now())).0.clone()),
        }
    }
}

impl Host for Thread {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.runtime.spawn(task);
    }

    fn connect<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, Result<Box<dyn Stream>>> {
        Box::pin(async move {
            ensure!(!address.host.contains('\0'), "the host's name has a zero character");
            let stream = TcpStream::connect((address.host.as_str(), address.port)).await?;
            stream.set_nodelay(true)?;
            let Some(tls) = &self.tls else { return Ok(Box::new(stream) as Box<dyn Stream>) };
            Ok(Box::new(tls.secure(&self.tls_context(tls)?, &address.host, stream).await?))
        })
    }
}
