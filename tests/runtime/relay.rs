//! A TCP relay on loopback, whose connections a test can cut.

use std::net::SocketAddr;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

pub struct Relay {
    pub address: SocketAddr,
    open: watch::Sender<bool>,
    _serving: JoinSet<()>,
}

impl Relay {
    pub async fn to(port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, open) = (listener.local_addr().unwrap(), watch::Sender::new(true));
        let (states, mut serving) = (open.subscribe(), JoinSet::new());
        serving.spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let mut state = states.clone();
                tokio::spawn(async move {
                    let pass = async {
                        let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
                        tokio::io::copy_bidirectional(&mut client, &mut server).await
                    };
                    tokio::select! {
                        biased;
                        _ = state.wait_for(|open| !open) => {}
                        _ = pass => {}
                    }
                });
            }
        });
        Self { address, open, _serving: serving }
    }

    pub fn set_open(&self, open: bool) {
        self.open.send_replace(open);
    }
}
