//! Every connection from an instance to a broker, to be cut or held up.

use std::io;
use std::path::Path;
use std::pin::Pin;
use std::process::Command;

use anyhow::{Result, ensure};
use openssl::ssl::{Ssl, SslAcceptor, SslFiletype, SslMethod};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;
use tokio_openssl::SslStream;

use crate::NODES;
use crate::brokers::{Brokers, Port, SCRIPTS};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Cut,
    /// What was sent arrives afterwards, even if its sender has hung up by then.
    HoldRequests,
    HoldReplies,
}

/// `None` stands for all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    pub effect: Effect,
    pub instance: Option<usize>,
    pub broker: Option<usize>,
}

pub struct Proxy {
    pub rules: watch::Sender<Vec<Rule>>,
    _runtime: Runtime,
}

impl Proxy {
    /// With a `tls_directory`, the proxy makes a certificate there, and speaks TLS to the instances.
    pub fn start(brokers: &Brokers, tls_directory: Option<&Path>) -> Result<Self> {
        let tls = tls_directory.map(acceptor).transpose()?;
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_io().build()?;
        let rules = watch::Sender::new(Vec::new());
        for broker in 0..NODES {
            let listener =
                runtime.block_on(TcpListener::bind(brokers.address(broker, Port::Proxy)))?;
            let (target, rules) = (brokers.address(broker, Port::BehindProxy), rules.subscribe());
            let tls = tls.clone();
            runtime.spawn(async move {
                loop {
                    let Ok((client, _)) = listener.accept().await else { continue };
                    tokio::spawn(accept(
                        client,
                        tls.clone(),
                        (broker, target.clone()),
                        rules.clone(),
                    ));
                }
            });
        }
        Ok(Self { rules, _runtime: runtime })
    }
}

#[derive(Clone)]
struct Connection {
    instance: usize,
    broker: usize,
    rules: watch::Receiver<Vec<Rule>>,
}

impl Connection {
    async fn until(&mut self, effect: Effect, applies: bool) {
        let (instance, broker) = (self.instance, self.broker);
        let hits = |rule: &Rule| {
            rule.effect == effect
                && rule.instance.is_none_or(|it| it == instance)
                && rule.broker.is_none_or(|it| it == broker)
        };
        let _ = self.rules.wait_for(|rules| rules.iter().any(hits) == applies).await;
    }

    async fn pump(
        mut self,
        hold: Effect,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let length = from.read(&mut buffer).await.unwrap_or(0);
            self.until(hold, false).await;
            if length == 0 || to.write_all(&buffer[..length]).await.is_err() {
                return drop(to.shutdown().await);
            }
        }
    }
}

fn acceptor(directory: &Path) -> Result<SslAcceptor> {
    let made = Command::new(format!("{SCRIPTS}/kafka/certificate")).arg(directory).status()?;
    ensure!(made.success(), "cannot make a certificate");
    let mut acceptor = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls())?;
    acceptor.set_private_key_file(directory.join("key.pem"), SslFiletype::PEM)?;
    acceptor.set_certificate_chain_file(directory.join("cert.pem"))?;
    Ok(acceptor.build())
}

async fn accept(
    client: TcpStream,
    tls: Option<SslAcceptor>,
    broker: (usize, String),
    rules: watch::Receiver<Vec<Rule>>,
) -> Result<()> {
    client.set_nodelay(true)?;
    let Some(tls) = tls else { return Ok(relay(client, broker, rules).await?) };
    let mut client = SslStream::new(Ssl::new(tls.context())?, client)?;
    Pin::new(&mut client).accept().await?;
    Ok(relay(client, broker, rules).await?)
}

async fn relay(
    mut client: impl AsyncRead + AsyncWrite + Unpin,
    (broker, target): (usize, String),
    rules: watch::Receiver<Vec<Rule>>,
) -> io::Result<()> {
    // A request has 14 bytes and then its client's id, which starts with the instance's number.
    let mut head = [0; 15];
    client.read_exact(&mut head).await?;
    let mut connection = Connection { instance: head[14].wrapping_sub(b'0').into(), broker, rules };
    let mut server = TcpStream::connect(target).await?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) =
        (tokio::io::split(client), server.split());
    let requests =
        connection.clone().pump(Effect::HoldRequests, (&head[..]).chain(from_client), to_server);
    let replies = connection.clone().pump(Effect::HoldReplies, from_server, to_client);
    tokio::select! {
        biased;
        () = connection.until(Effect::Cut, true) => {}
        _ = futures::future::join(requests, replies) => {}
    }
    Ok(())
}
