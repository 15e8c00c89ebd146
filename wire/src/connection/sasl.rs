//! Logs a connection in with SASL: PLAIN (RFC 4616), SCRAM, or OAUTHBEARER (RFC 7628).

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
};

use super::api::text;
use super::scram::Scram;
use super::socket::Socket;
use crate::error::Error;
use crate::settings::{Login, ScramHash};

/// Logs in, or logs in again. Returns for how long the login is valid, if the broker limits that (KIP-368).
pub(super) async fn log_in(socket: &mut Socket, login: &Login) -> Result<Option<Duration>> {
    let last = match login {
        Login::Plain { username, password } => {
            choose(socket, "PLAIN").await?;
            say(socket, format!("\0{username}\0{password}")).await?
        }
        Login::Scram { hash, username, password } => {
            let name = if *hash == ScramHash::Sha256 { "SCRAM-SHA-256" } else { "SCRAM-SHA-512" };
            choose(socket, name).await?;
            let scram = Scram::new(*hash, username)?;
            let challenge = say(socket, scram.first_message()).await?;
            let (proof, expected) = scram.answer(&challenge.auth_bytes, password)?;
            let last = say(socket, proof).await?;
            expected.check(&last.auth_bytes)?;
            last
        }
        Login::OAuthBearer { tokens, extensions } => {
            let token = tokens().await.context("cannot get a token")?;
            choose(socket, "OAUTHBEARER").await?;
            let pairs = extensions.iter().map(|(name, value)| format!("{name}={value}\x01"));
            let pairs = String::from_iter(pairs);
            let last = say(socket, format!("n,,\x01auth=Bearer {token}\x01{pairs}\x01")).await?;
            let complaint = String::from_utf8_lossy(&last.auth_bytes);
            ensure!(complaint.is_empty(), "the broker refuses the token: {complaint}");
            last
        }
    };
    let lifetime = u64::try_from(last.session_lifetime_ms).ok().filter(|&millis| millis > 0);
    Ok(lifetime.map(Duration::from_millis))
}

async fn choose(socket: &mut Socket, mechanism: &str) -> Result<()> {
    let answer = socket.exchange(SaslHandshakeRequest::default().with_mechanism(text(mechanism)));
    let answer = answer.await?;
    let offered = || format!("the broker has the SASL mechanisms {:?}", answer.mechanisms);
    Error::check(answer.error_code).with_context(offered)
}

async fn say(socket: &mut Socket, message: String) -> Result<SaslAuthenticateResponse> {
    let request = SaslAuthenticateRequest::default().with_auth_bytes(message.into());
    let answer = socket.exchange(request).await?;
    if let Err(refusal) = Error::check(answer.error_code) {
        bail!("{refusal}: {}", answer.error_message.unwrap_or_default());
    }
    Ok(answer)
}
