//! Signs requests to S3 with OpenSSL, which Millbeck has anyway. `object_store` would otherwise build a second
//! library for cryptography.

use object_store::client::{
    CryptoProvider, DigestAlgorithm, DigestContext, HmacContext, Signer, SigningAlgorithm,
};
use object_store::{Error, Result};
use openssl::hash::MessageDigest;
use openssl::pkey::{PKey, Private};
use openssl::sha::Sha256;

#[derive(Debug)]
pub(super) struct OpenSsl;

struct Digest {
    hasher: Sha256,
    result: [u8; 32],
}

struct Hmac {
    key: PKey<Private>,
    /// What is signed is a few short lines.
    message: Vec<u8>,
    result: Vec<u8>,
}

fn failed(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::Generic { store: "S3", source: cause.into() }
}

fn require_sha256(algorithm: &DigestAlgorithm) -> Result<()> {
    match algorithm {
        DigestAlgorithm::Sha256 => Ok(()),
        other => Err(failed(format!("cannot compute {other:?}"))),
    }
}

impl CryptoProvider for OpenSsl {
    fn digest(&self, algorithm: DigestAlgorithm) -> Result<Box<dyn DigestContext>> {
        require_sha256(&algorithm)?;
        Ok(Box::new(Digest { hasher: Sha256::new(), result: [0; 32] }))
    }

    fn hmac(&self, algorithm: DigestAlgorithm, secret: &[u8]) -> Result<Box<dyn HmacContext>> {
        require_sha256(&algorithm)?;
        let key = PKey::hmac(secret).map_err(failed)?;
        Ok(Box::new(Hmac { key, message: Vec::new(), result: Vec::new() }))
    }

    fn sign(&self, algorithm: SigningAlgorithm, _: &[u8]) -> Result<Box<dyn Signer>> {
        Err(failed(format!("S3 does not sign with {algorithm:?}")))
    }
}

impl DigestContext for Digest {
    fn update(&mut self, data: &[u8]) {
        self.hasher.update(data);
    }

    fn finish(&mut self) -> Result<&[u8]> {
        self.result = self.hasher.clone().finish();
        Ok(&self.result)
    }
}

impl HmacContext for Hmac {
    fn update(&mut self, data: &[u8]) {
        self.message.extend_from_slice(data);
    }

    fn finish(&mut self) -> Result<&[u8]> {
        let signer = openssl::sign::Signer::new(MessageDigest::sha256(), &self.key);
        self.result =
            signer.and_then(|mut it| it.sign_oneshot_to_vec(&self.message)).map_err(failed)?;
        Ok(&self.result)
    }
}

#[test]
fn it_gives_the_published_test_vectors() {
    let hex = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
    let mut digest = OpenSsl.digest(DigestAlgorithm::Sha256).unwrap();
    [b"a", b"b", b"c"].iter().for_each(|piece| digest.update(*piece));
    let expected = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    assert_eq!(hex(digest.finish().unwrap()), expected);

    // RFC 4231, test case 2.
    let mut hmac = OpenSsl.hmac(DigestAlgorithm::Sha256, b"Jefe").unwrap();
    ["what do ya want ", "for nothing?"].iter().for_each(|piece| hmac.update(piece.as_bytes()));
    let expected = "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843";
    assert_eq!(hex(hmac.finish().unwrap()), expected);
}
