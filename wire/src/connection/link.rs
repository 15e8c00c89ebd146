//! A handle to one connection, and the task that serves it.
//!
//! Requests go out in the order in which they were made, without waiting for each other's responses. The
//! first fault ends the connection and fails every request on it. Its owner then opens another.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until, timeout};

use super::api::{Api, Versions, decode};
use super::sasl;
use super::socket::{Sent, Socket};
use crate::error::{Error, ErrorKind, Result};
use crate::host::Host;
use crate::settings::{Address, Settings};

/// What a response may hold besides one record batch of the largest size.
const RESPONSE_ROOM: usize = 32 << 20;
/// The share of a login's lifetime after which the connection logs in again.
const LOGIN_RENEWAL: f64 = 0.8;
const LONGEST_LOGIN: Duration = Duration::from_secs(30 * 86_400);
const LONGEST_THROTTLE: Duration = Duration::from_secs(600);

/// The connection is closed once every clone has been dropped, and nobody waits for a response.
#[derive(Clone)]
pub(crate) struct Link {
    /// Needs no bound: each caller limits its requests under way.
    calls: mpsc::UnboundedSender<Box<dyn Call>>,
    _wanted: Arc<oneshot::Sender<()>>,
}

impl Link {
    /// Begins to connect. Requests can be made at once.
    pub fn open(host: &Arc<dyn Host>, settings: &Arc<Settings>, address: Address) -> Self {
        let ((calls, queued), (wanted, unwanted)) = (mpsc::unbounded_channel(), oneshot::channel());
        let task = LinkTask { settings: settings.clone(), queued, awaited: VecDeque::new() };
        let run = task.run(host.clone(), address);
        host.spawn(Box::pin(async move {
            tokio::select! {
                biased;
                _ = unwanted => {}
                () = run => {}
            }
        }));
        Self { calls, _wanted: Arc::new(wanted) }
    }

    pub fn is_closed(&self) -> bool {
        self.calls.is_closed()
    }

    /// Queues a request at once, and not when the future is first polled. If the future is dropped before the
    /// request's turn, nothing is sent.
    pub fn ask<R: Api>(&self, request: R) -> impl Future<Output = Result<R::Response>> + use<R> {
        self.ask_in(request, R::SPOKEN)
    }

    /// As `ask`, in one of these `versions`.
    pub fn ask_in<R: Api>(
        &self,
        request: R,
        versions: Versions,
    ) -> impl Future<Output = Result<R::Response>> + use<R> {
        let ((reply, answer), wait) = (oneshot::channel(), request.wait());
        let call =
            TypedCall { request: Some(request), versions, wait, sent: Sent::default(), reply };
        let (is_queued, link) = (self.calls.send(Box::new(call)).is_ok(), self.clone());
        async move {
            let _keeps_it_open = link;
            match answer.await {
                Ok(outcome) => outcome,
                Err(_) if is_queued => Err(Error::closed()),
                Err(_) => Err(Error::unreachable("the connection has just been closed")),
            }
        }
    }
}

/// A request of any type, and the channel for its response.
trait Call: Send {
    /// Encodes the request. Returns nothing if that fails or its caller has gone.
    fn encode(self: Box<Self>, socket: &mut Socket) -> Option<Box<dyn Call>>;

    /// For how long the broker may hold the response back.
    fn wait(&self) -> Duration;

    /// Hands the response to the caller, and returns for how long the broker throttles.
    fn complete(self: Box<Self>, frame: Bytes, address: &Address) -> anyhow::Result<Duration>;

    fn fail(self: Box<Self>, cause: &str);
}

struct TypedCall<R: Api> {
    /// `None` once it has been encoded.
    request: Option<R>,
    versions: Versions,
    wait: Duration,
    sent: Sent,
    reply: oneshot::Sender<Result<R::Response>>,
}

impl<R: Api> Call for TypedCall<R> {
    fn encode(mut self: Box<Self>, socket: &mut Socket) -> Option<Box<dyn Call>> {
        let request = self.request.take().filter(|_| !self.reply.is_closed())?;
        match socket.encode(request, self.versions.clone()) {
            Ok(sent) => self.sent = sent,
            Err(error) => return self.reply.send(Err(error)).ok().and(None),
        }
        Some(self)
    }

    fn wait(&self) -> Duration {
        self.wait
    }

    fn complete(self: Box<Self>, frame: Bytes, address: &Address) -> anyhow::Result<Duration> {
        match decode::<R>(frame, self.sent.version, self.sent.correlation) {
            Ok(response) => {
                let throttle = R::throttle_ms(&response).try_into().unwrap_or(0);
                let _ = self.reply.send(Ok(response));
                Ok(Duration::from_millis(throttle).min(LONGEST_THROTTLE))
            }
            Err(cause) => {
                let cause = cause.context(format!("its response to a {} is damaged", R::NAME));
                self.fail(&format!("the broker at {address}: {cause:#}"));
                Err(cause)
            }
        }
    }

    fn fail(self: Box<Self>, cause: &str) {
        let is_in_doubt = self.request.is_none() && !R::IS_REPEATABLE;
        let kind = if is_in_doubt { ErrorKind::InDoubt } else { ErrorKind::Unreachable };
        let _ = self.reply.send(Err(Error::new(kind, cause)));
    }
}

struct LinkTask {
    settings: Arc<Settings>,
    queued: mpsc::UnboundedReceiver<Box<dyn Call>>,
    /// The requests that have been sent. A broker answers them in order.
    awaited: VecDeque<Box<dyn Call>>,
}

impl LinkTask {
    async fn run(mut self, host: Arc<dyn Host>, address: Address) {
        let Err(cause) = self.serve(&*host, &address).await;
        let cause = format!("the broker at {address}: {cause:#}");
        tracing::debug!("closing the connection to {cause}");
        self.queued.close();
        self.awaited.into_iter().for_each(|call| call.fail(&cause));
        while let Some(call) = self.queued.recv().await {
            call.fail(&cause);
        }
    }

    async fn serve(&mut self, host: &dyn Host, address: &Address) -> anyhow::Result<Infallible> {
        let settings = self.settings.clone();
        let greet =
            async { Socket::greet(host.connect(address).await?, &settings.client_id).await };
        let mut socket = within(settings.connect_timeout, greet).await.context("cannot connect")?;
        let mut login_due = log_in(&mut socket, &settings).await?;
        // The first is when the present wait began: for the oldest awaited response, or for a request.
        let (mut since, mut throttled_until) = (Instant::now(), Instant::now());
        loop {
            let now = Instant::now();
            let is_throttled = now < throttled_until;
            // A login cannot overlap other requests, so those under way must end first.
            let must_drain = !self.awaited.is_empty() && login_due.is_some_and(|due| due <= now);
            let patience = match self.awaited.front() {
                Some(call) => call.wait() + settings.request_timeout,
                None => settings.idle_timeout,
            };
            tokio::select! {
                biased;
                frame = socket.read(settings.max_batch_bytes.saturating_add(RESPONSE_ROOM)) => {
                    let frame = frame?;
                    let call = self.awaited.pop_front().context("it sent a response unasked")?;
                    let throttle = call.complete(frame, address)?;
                    since = Instant::now();
                    throttled_until = throttled_until.max(since + throttle);
                }
                Some(call) = self.queued.recv(), if !is_throttled && !must_drain => {
                    // From here on, a fault fails this call too.
                    self.awaited.push_back(call);
                    if self.awaited.len() == 1 {
                        if login_due.is_some_and(|due| due <= Instant::now()) {
                            login_due = log_in(&mut socket, &settings).await?;
                        }
                        since = Instant::now();
                    }
                    self.send_last(&mut socket).await?;
                }
                () = sleep_until(throttled_until), if is_throttled => {}
                () = sleep_until(since.max(throttled_until) + patience) => match self.awaited.len() {
                    0 => bail!("it has been idle for {patience:?}"),
                    _ => bail!("it has not answered for {patience:?}"),
                }
            }
        }
    }

    /// Sends the call at the end of `awaited`.
    async fn send_last(&mut self, socket: &mut Socket) -> anyhow::Result<()> {
        let Some(call) = self.awaited.pop_back().and_then(|call| call.encode(socket)) else {
            return Ok(());
        };
        self.awaited.push_back(call);
        within(self.settings.request_timeout, socket.write()).await.context("cannot send a request")
    }
}

/// Logs in if the settings say so, and returns when to do so again.
async fn log_in(socket: &mut Socket, settings: &Settings) -> anyhow::Result<Option<Instant>> {
    let (Some(login), began) = (&settings.login, Instant::now()) else { return Ok(None) };
    let lifetime = within(settings.connect_timeout, sasl::log_in(socket, login)).await;
    let lifetime = lifetime.context("cannot log in")?;
    Ok(lifetime.map(|lifetime| began + lifetime.min(LONGEST_LOGIN).mul_f64(LOGIN_RENEWAL)))
}

async fn within<T>(
    limit: Duration,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    timeout(limit, work).await.unwrap_or_else(|_| Err(anyhow!("it took more than {limit:?}")))
}
