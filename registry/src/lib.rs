//! Serdes in the wire format of Confluent's schema registry: a zero byte, a schema's id, and the data.
//!
//! Applications depend on `millbeck`, which re-exports the stable part of this crate.

#[cfg(feature = "avro")]
mod avro;
mod json;
#[cfg(feature = "protobuf")]
mod protobuf;
mod registry;
#[cfg(feature = "avro")]
mod schemas;

#[cfg(feature = "avro")]
pub use avro::Avro;
pub use json::JsonSchema;
#[cfg(feature = "protobuf")]
pub use protobuf::Protobuf;
pub use registry::{Registry, RegistryBuilder};

fn write_frame(id: Option<u32>, out: &mut Vec<u8>) -> anyhow::Result<()> {
    let Some(id) = id else {
        anyhow::bail!("this serde only reads: make one with a subject to write")
    };
    out.push(0);
    out.extend_from_slice(&id.to_be_bytes());
    Ok(())
}

/// The schema's id, and the data.
fn read_frame(bytes: &[u8]) -> anyhow::Result<(u32, &[u8])> {
    match bytes.split_first_chunk() {
        Some((&[0, a, b, c, d], data)) => Ok((u32::from_be_bytes([a, b, c, d]), data)),
        _ => anyhow::bail!("it lacks the five-byte Confluent framing, a zero and a schema's id"),
    }
}
