//! A TCP relay on loopback, whose connections a test can cut and whose Kafka messages it can change.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

/// Tells whether a message is to pass. One that does not ends its connection.
type Filter = Arc<Mutex<Box<dyn FnMut(&mut [u8]) -> bool + Send>>>;

pub struct Relay {
    pub address: SocketAddr,
    open: watch::Sender<bool>,
    requests: Filter,
    responses: Filter,
    _serving: JoinSet<()>,
}

async fn pass(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    filter: Filter,
) -> std::io::Result<()> {
    loop {
        let length = from.read_u32().await?;
        let mut message = vec![0; length as usize];
        from.read_exact(&mut message).await?;
        if !filter.lock().unwrap()(&mut message) {
            return Err(std::io::ErrorKind::ConnectionAborted.into());
        }
        to.write_all(&[&length.to_be_bytes()[..], &message].concat()).await?;
    }
}

impl Relay {
    pub async fn to(port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, open) = (listener.local_addr().unwrap(), watch::Sender::new(true));
        let (states, mut serving) = (open.subscribe(), JoinSet::new());
        let filters: [Filter; 2] =
            [(); 2].map(|()| -> Filter { Arc::new(Mutex::new(Box::new(|_| true))) });
        let [requests, responses] = filters.clone();
        serving.spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let (mut state, [requests, responses]) = (states.clone(), filters.clone());
                tokio::spawn(async move {
                    let both_ways = async {
                        let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
                        client.set_nodelay(true).and(server.set_nodelay(true))?;
                        let (client, server) = (client.split(), server.split());
                        tokio::try_join!(
                            pass(client.0, server.1, requests),
                            pass(server.0, client.1, responses)
                        )
                    };
                    tokio::select! {
                        biased;
                        _ = state.wait_for(|open| !open) => {}
                        _ = both_ways => {}
                    }
                });
            }
        });
        Self { address, open, requests, responses, _serving: serving }
    }

    pub fn set_open(&self, open: bool) {
        self.open.send_replace(open);
    }

    /// Lets only those requests through of whose API key `passes` says so.
    pub fn filter_requests(&self, mut passes: impl FnMut(u16) -> bool + Send + 'static) {
        *self.requests.lock().unwrap() =
            Box::new(move |request| passes(u16::from_be_bytes([request[0], request[1]])));
    }

    /// Keeps the next request with this API key from the broker, ends its connection, and gives it.
    pub async fn intercept(&self, key: u16) -> Vec<u8> {
        let (sender, intercepted) = tokio::sync::oneshot::channel();
        let mut sender = Some(sender);
        *self.requests.lock().unwrap() = Box::new(move |request| {
            let sender = sender.take_if(|_| request.starts_with(&key.to_be_bytes()));
            sender.map(|sender| sender.send(request.to_vec())).is_none()
        });
        intercepted.await.unwrap()
    }

    /// Replaces these bytes in the responses, the next so many `times`. It gives the times that are left.
    pub fn replace(&self, old: Vec<u8>, new: Vec<u8>, times: usize) -> watch::Receiver<usize> {
        let (left, watcher) = watch::channel(times);
        *self.responses.lock().unwrap() = Box::new(move |response| {
            while let Some(at) = response.windows(old.len()).position(|it| it == old)
                && *left.borrow() > 0
            {
                response[at..][..new.len()].copy_from_slice(&new);
                left.send_modify(|left| *left -= 1);
            }
            true
        });
        watcher
    }
}
