//! Simulated membership of the consumer group, by heartbeats. A silent member is evicted, and learns of its
//! eviction only later.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use async_trait::async_trait;
use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::client::Client;
use crate::cluster::{Cluster, Member, MembershipState, Producer, ProducerSpec, Result};

/// The group coordinator's record of one member.
#[derive(Default)]
struct Session {
    /// The member, and the time of its last heartbeat.
    member: Option<(Arc<dyn Member>, Instant)>,
    left: bool,
}

pub(super) struct SimulatedMember {
    client: Client,
    session: Arc<Mutex<Session>>,
    membership_state: watch::Receiver<MembershipState>,
    _heart: JoinSet<()>,
}

impl SimulatedMember {
    pub fn join(client: Client, topic: &str) -> Self {
        let (session, mut heart) = (Arc::<Mutex<Session>>::default(), JoinSet::new());
        let (publisher, membership_state) = watch::channel(MembershipState::default());
        let own = (client.clone(), session.clone(), topic.to_owned());
        heart.spawn(async move {
            loop {
                let (client, session, topic) = own.clone();
                if let Ok(membership_state) =
                    own.0.link.request(heartbeat(client, session, topic)).await
                {
                    publisher.send_replace(membership_state);
                }
                sleep(own.0.config.heartbeat_interval).await;
            }
        });
        Self { client, session, membership_state, _heart: heart }
    }
}

async fn heartbeat(
    client: Client,
    shared: Arc<Mutex<Session>>,
    topic: String,
) -> Result<MembershipState> {
    let mut session = shared.lock().await;
    if session.left || client.link.crashed.load(Ordering::Relaxed) {
        return Ok(MembershipState::default());
    }
    let member = match session.member.take() {
        Some((member, _)) => member,
        None => {
            let member = client.broker.join(&topic).await?;
            tokio::spawn(expire(client, shared.clone(), member.clone()));
            member
        }
    };
    let membership_state = member.membership_state().borrow().clone();
    // An evicted member joins afresh with its next heartbeat.
    let stays = membership_state.member_id.is_some() || membership_state.fault.is_some();
    session.member = stays.then(|| (member, Instant::now()));
    Ok(membership_state)
}

async fn expire(client: Client, session: Arc<Mutex<Session>>, member: Arc<dyn Member>) {
    loop {
        let heard = session.lock().await.member.as_ref().map(|&(_, heard)| heard);
        match heard.map(|heard| heard + client.config.session_timeout) {
            Some(end) if end > Instant::now() => sleep_until(end).await,
            _ => return member.leave(true).await,
        }
    }
}

#[async_trait]
impl Member for SimulatedMember {
    fn membership_state(&self) -> watch::Receiver<MembershipState> {
        self.membership_state.clone()
    }

    async fn producer(&self, spec: ProducerSpec) -> Result<Box<dyn Producer>> {
        self.client.batches.producers(self.membership_state()).create(spec).await
    }

    async fn leave(&self, for_good: bool) {
        let session = self.session.clone();
        let leave = async move {
            let mut session = session.lock().await;
            session.left = true;
            if let Some((member, _)) = &session.member {
                member.leave(for_good).await;
            }
            Ok(())
        };
        let _ = self.client.link.request(leave).await;
    }
}
