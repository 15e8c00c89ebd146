//! The client's messages of a SCRAM login (RFC 5802).
//!
//! Kafka hashes a password as it is, without the RFC's SASLprep. A general SASL library would therefore fail
//! for some passwords that are not ASCII.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use openssl::hash::{MessageDigest, hash};
use openssl::pkey::PKey;
use openssl::sign::Signer;

use crate::settings::ScramHash;

/// With fewer, a false broker could learn the password cheaply. With more, it could keep a thread busy.
const ITERATIONS: RangeInclusive<usize> = 4096..=1 << 20;

pub(super) struct Scram {
    digest: MessageDigest,
    nonce: String,
    /// The first message, without the part about channel binding.
    introduction: String,
}

/// The last message of a broker that knows the password.
pub(super) struct ServerSignature(String);

impl Scram {
    pub fn new(hash: ScramHash, username: &str) -> Result<Self> {
        let mut random = [0; 24];
        openssl::rand::rand_bytes(&mut random)?;
        Ok(Self::with_nonce(hash, username, STANDARD.encode(random)))
    }

    fn with_nonce(hash: ScramHash, username: &str, nonce: String) -> Self {
        let digest = match hash {
            ScramHash::Sha256 => MessageDigest::sha256(),
            ScramHash::Sha512 => MessageDigest::sha512(),
        };
        let name = username.replace('=', "=3D").replace(',', "=2C");
        Self { digest, introduction: format!("n={name},r={nonce}"), nonce }
    }

    pub fn first_message(&self) -> String {
        format!("n,,{}", self.introduction)
    }

    /// The message that proves that the client knows the password, and the reply to expect.
    pub fn answer(&self, challenge: &[u8], password: &str) -> Result<(String, ServerSignature)> {
        let challenge = str::from_utf8(challenge)?;
        let field = |name: &str| {
            let found = challenge.split(',').find_map(|field| field.strip_prefix(name));
            found.context("the broker's SCRAM challenge is incomplete")
        };
        let (nonce, salt, iterations) =
            (field("r=")?, STANDARD.decode(field("s=")?)?, field("i=")?.parse()?);
        ensure!(
            nonce.starts_with(&self.nonce),
            "the broker's SCRAM challenge is for another login"
        );
        ensure!(ITERATIONS.contains(&iterations), "the broker wants {iterations} SCRAM iterations");

        let mut salted = vec![0; self.digest.size()];
        openssl::pkcs5::pbkdf2_hmac(
            password.as_bytes(),
            &salt,
            iterations,
            self.digest,
            &mut salted,
        )?;
        // `biws` is "n,," in base64.
        let unproven = format!("c=biws,r={nonce}");
        let conversation = format!("{},{challenge},{unproven}", self.introduction);
        let client_key = self.hmac(&salted, "Client Key")?;
        let signature = self.hmac(&hash(self.digest, &client_key)?, &conversation)?;
        let proof = Vec::from_iter(client_key.iter().zip(signature).map(|(key, mask)| key ^ mask));
        let expected = self.hmac(&self.hmac(&salted, "Server Key")?, &conversation)?;
        let expected = ServerSignature(format!("v={}", STANDARD.encode(expected)));
        Ok((format!("{unproven},p={}", STANDARD.encode(proof)), expected))
    }

    fn hmac(&self, key: &[u8], message: &str) -> Result<Vec<u8>> {
        let key = PKey::hmac(key)?;
        Ok(Signer::new(self.digest, &key)?.sign_oneshot_to_vec(message.as_bytes())?)
    }
}

impl ServerSignature {
    pub fn check(&self, reply: &[u8]) -> Result<()> {
        let signature = reply.split(|&byte| byte == b',').next().unwrap_or_default();
        let expected = self.0.as_bytes();
        let is_right =
            signature.len() == expected.len() && openssl::memcmp::eq(signature, expected);
        ensure!(is_right, "the broker has not proved that it knows the password");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NONCE: &str = "rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";

    fn scram(username: &str) -> Scram {
        Scram::with_nonce(ScramHash::Sha256, username, NONCE[..20].into())
    }

    fn challenge(nonce: &str, iterations: u32) -> Vec<u8> {
        format!("r={nonce},s=W22ZaJ0SNY7soEsUEjb6gQ==,i={iterations}").into()
    }

    #[test]
    fn the_example_of_rfc_7677_is_reproduced() {
        let (proof, expected) = scram("user").answer(&challenge(NONCE, 4096), "pencil").unwrap();
        assert_eq!(
            proof,
            format!("c=biws,r={NONCE},p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=")
        );
        assert!(expected.check(b"v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=").is_ok());
        assert!(expected.check(b"v=7rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=").is_err());
        assert!(expected.check(b"").is_err());
    }

    #[test]
    fn a_name_stays_text_and_a_false_challenge_is_refused() {
        assert!(scram("a,r=b").first_message().starts_with("n,,n=a=2Cr=3Db,r="));
        for challenge in [challenge("other", 4096), challenge(NONCE, 1), challenge(NONCE, 1 << 30)]
        {
            assert!(scram("user").answer(&challenge, "pencil").is_err());
        }
    }
}
